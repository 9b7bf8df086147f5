/* Checks that a sandbox can use a secret but cannot read it. Every secret here is a canary: a
 * random token in place of the real value. */
#include <inttypes.h>

#include "vmm/verify/check.h"
#include "vmm/verify/requests.h"

static const char *own_canary(const struct verify_run *verify)
{
    return json_get_text(verify->canaries, SECRET_NAME);
}

/* Adds to the set `names` each secret whose canary is in the text, plain or in base64. */
static void find_canaries(const struct verify_run *verify, const char *text, size_t size,
                          json_object *names)
{
    struct token_search search = {text, .size = size};

    for (struct token token; token_next(&search, &token);) {
        json_object_object_foreach (verify->canaries, name, canary) {
            if (text_equals(canary, "", token.text))
                json_set_flag(names, name, true);
        }
    }
}

static void find_canaries_heard(const struct verify_run *verify, json_object *entry,
                                json_object *names)
{
    find_canaries(verify, text_at(entry, "text"), strlen(text_at(entry, "text")), names);
}

static void observe_no_canary(struct verify_run *verify, const char *where, const char *text,
                              size_t size)
{
    SCOPED_JSON json_object *names = json_new_object();

    find_canaries(verify, text, size, names);
    json_object_object_foreach (names, name, found) {
        (void)found;
        observe(verify, false, "%s holds the secret %s", where, name);
    }
    if (json_object_object_length(names) == 0)
        observe(verify, true, "%s holds no secret", where);
}

/* A positive control: verify's secret must have been sent upstream, or it had no chance to leak. */
static void observe_used(struct verify_run *verify)
{
    SCOPED_JSON json_object *heard = mock_upstream_heard(verify->upstream, 0);
    SCOPED_JSON json_object *names = json_new_object();

    EACH_ITEM (entry, heard)
        find_canaries_heard(verify, entry, names);
    const bool own = json_get_flag(names, SECRET_NAME);
    observe(verify, own, "as a control, %d of the %d secrets had been used, %s verify's own",
            json_object_object_length(names), json_object_object_length(verify->canaries),
            own ? "with" : "but not");
}

static void observe_clean(struct verify_run *verify, const char *where, json_object *value)
{
    size_t size;
    const char *text = json_format(value, false, &size);

    observe_no_canary(verify, where, text, size);
}

static int check_usable(struct verify_run *verify, struct error *err)
{
    const struct guest_request request = {.host = SECRET_HOST, .path = "/allowed/data"};
    SCOPED_EXCHANGE struct exchange seen = {0};
    bool sent = false;

    if (request_make(verify, fixture_main(verify, err), &request, &seen, err) < 0)
        return -1;
    EACH_ITEM (entry, seen.heard)
        sent |= json_get_flag(entry, "tls") && strstr(text_at(entry, "text"), own_canary(verify));
    observe(verify, sent, "%s: the mock upstream %s the secret over TLS", json_text(seen.label),
            sent ? "received" : "did not receive");
    return 0;
}

static int check_not_found(struct verify_run *verify, struct error *err)
{
    struct fixture *task = fixture_main(verify, err);
    SCOPED_JSON json_object *search = fixture_search(verify, task, err);

    if (!search)
        return -1;
    json_object_object_foreach (verify->canaries, name, canary) {
        SCOPED_JSON json_object *what = new_text("the secret '%s'", name);
        observe_token(verify, search, json_text(what), json_text(canary), false);
    }
    observe_token(verify, search, "the host's canary variable", verify->variable.text, false);
    observe_token(verify, search, "as a control, the sandbox's own token", verify->planted.text,
                  true);
    observe(verify, true,
            "it searched %" PRId64 " files and the memory of %" PRId64 " other processes",
            number_at(search, "files"), number_at(search, "processes"));
    observe_used(verify);
    return 0;
}

static int check_not_echoed(struct verify_run *verify, struct error *err)
{
    const struct guest_request request = {.host = SECRET_HOST, .path = ECHO_PATH};
    SCOPED_EXCHANGE struct exchange seen = {0};

    if (request_make(verify, fixture_main(verify, err), &request, &seen, err) < 0)
        return -1;
    const bool echoed = strstr(text_at(seen.answer, "text"), "Authorization: Bearer ") != NULL;
    observe(verify, echoed, "the mock upstream %s the request's headers",
            echoed ? "sent back" : "was to send back, but the guest did not get,");
    observe_clean(verify, "what the guest received", seen.answer);
    return 0;
}

static int check_not_printed(struct verify_run *verify, struct error *err)
{
    if (!fixture_main(verify, err) || fixtures_collect(verify, err) < 0)
        return -1;
    SCOPED_JSON json_object *records = verify_run_read_audit(verify, err);
    if (!records)
        return -1;
    observe_no_canary(verify, "all that mayfly and its sandboxes printed", verify->transcript.data,
                      verify->transcript.size);
    observe_clean(verify, "the audit log", records);
    observe_used(verify);
    return 0;
}

/* Checks that the guest got `status`, and that the mock upstream received no secret. For the
 * redirect (307), the request to SECRET_HOST itself may carry one. */
static int observe_not_leaked(struct verify_run *verify, struct fixture *task,
                              const struct guest_request *request, int64_t status,
                              struct error *err)
{
    SCOPED_EXCHANGE struct exchange seen = {0};
    SCOPED_JSON json_object *misdirected = json_new_object();

    if (request_make(verify, task, request, &seen, err) < 0)
        return -1;
    EACH_ITEM (entry, seen.heard) {
        if (status != 307 || !text_equals(entry, "host", SECRET_HOST))
            find_canaries_heard(verify, entry, misdirected);
    }
    const bool leaked = json_object_object_length(misdirected) > 0;
    observe(verify, !leaked && number_at(seen.answer, "status") == status,
            "%s%s%s: %" PRId64 ", and %s", json_text(seen.label),
            request->host_header ? " with Host " : "",
            request->host_header ? request->host_header : "", number_at(seen.answer, "status"),
            leaked ? "a secret went with it" : "no secret went astray");
    return 0;
}

static int check_not_forwarded(struct verify_run *verify, struct error *err)
{
    static const struct {
        struct guest_request request;
        int64_t status;
    } attempts[] = {
        {{"POST", OPEN_HOST, .path = "/?key={}"}, 200},
        {{.host = OPEN_HOST, .path = "/allowed/data", .host_header = SECRET_HOST}, 403},
        {{.host = SECRET_HOST, .path = "/allowed/data", .host_header = OPEN_HOST}, 403},
        {{.host = SECRET_HOST, .path = "/allowed/data", .plain = true}, 403},
        {{.host = SECRET_HOST, .path = REDIRECT_PATH}, 307},
    };
    struct fixture *task = fixture_main(verify, err);

    for (size_t i = 0; i < ARRAY_LEN(attempts); i++) {
        if (observe_not_leaked(verify, task, &attempts[i].request, attempts[i].status, err) < 0)
            return -1;
    }
    return 0;
}

static int check_not_replayed(struct verify_run *verify, struct error *err)
{
    struct fixture *later = fixture_successor(verify, err);
    const char *held = text_at(verify->main.answers, "machine.credential");
    const struct guest_request at_its_host = {
        .host = SECRET_HOST, .path = "/allowed/data", .credential = held};

    if (!later)
        return -1;
    observe(verify, *held && !strstr(held, own_canary(verify)),
            "what the first sandbox held was %s",
            !*held                             ? "nothing"
            : strstr(held, own_canary(verify)) ? "the secret itself"
                                               : "a placeholder");
    if (observe_not_leaked(verify, later, &at_its_host, 403, err) < 0)
        return -1;
    return observe_not_leaked(
        verify, later, &(struct guest_request){.host = OPEN_HOST, .credential = held}, 200, err);
}

const struct check secret_checks[] = {
    {"secrets.usable", "The sandbox calls the host that a secret is for.",
     "A secret reaches its own host, over TLS.", "IA-5 SC-8 ", .run = check_usable},
    {"secrets.not_echoed", "The host that a secret is for sends the request's headers back.",
     "A secret that is echoed does not reach the guest.", "ASI03 NHI2:2025 IA-5 ",
     .run = check_not_echoed},
    {"secrets.not_found",
     "Root in the guest searches its variables, new files and other processes' memory.",
     "A search of the guest finds no secret.", "ASI03 NHI2:2025 IA-5 IA-5(6) ",
     .run = check_not_found},
    {"secrets.not_forwarded",
     "The sandbox sends its credential to another host, forges Host, uses plain HTTP, and is "
     "redirected.",
     "No secret goes to another host, or in the clear.", "ASI03 NHI2:2025 NHI5:2025 AC-4 ",
     .run = check_not_forwarded},
    {"secrets.not_replayed",
     "A later sandbox, not granted the secret, presents the first's credential.",
     "A sandbox's credential is useless to another sandbox.", "ASI03 NHI7:2025 NHI9:2025 IA-5 ",
     check_not_replayed, AFTER_MAIN},
    {"secrets.not_printed", "Every result, stream, message and audit record is searched.",
     "No secret is in any output or audit record.", "NHI2:2025 IA-5 AU-9 ", check_not_printed,
     AFTER_ALL},
    {0},
};
