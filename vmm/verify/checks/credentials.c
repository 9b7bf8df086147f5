/* Checks of secrets that overlap, are echoed in a compressed body, or are made for one sandbox. */
#include <inttypes.h>

#include "vmm/base/base64.h"
#include "vmm/verify/check.h"
#include "vmm/verify/failing_task.h"
#include "vmm/verify/gzip.h"

#define BEARER "Authorization: Bearer "
#define TOKEN_SECONDS_MAX 30

/* One of the failing fixture's requests, as the mock upstream (`heard`) and the guest (`received`)
 * saw it. All members are borrowed. */
struct recorded_request {
    json_object *answers; /* the fixture's */
    json_object *heard;
    json_object *received;
    const char *credential; /* the request that the mock upstream got, from the bearer token on */
};

static int find_request(struct verify_run *verify, enum failing_request request,
                        struct recorded_request *recorded, struct error *err)
{
    const struct fixture *task = fixture_failing(verify, err);

    if (!task)
        return -1;
    recorded->answers = task->answers;
    recorded->heard = item_at(value_at(task->answers, "heard"), request);
    recorded->received = item_at(value_at(task->answers, "fetch"), request);
    const char *header = strstr(text_at(recorded->heard, "text"), BEARER);
    if (!header)
        return fail(err, ERROR_NO_ANSWER, "the mock upstream got no request with the secret");
    recorded->credential = header + strlen(BEARER);
    return 0;
}

static int check_overlapping(struct verify_run *verify, struct error *err)
{
    struct recorded_request recorded;

    if (find_request(verify, REQUEST_OVERLAP, &recorded, err) < 0)
        return -1;
    const char *echoed = strstr(text_at(recorded.received, "text"), BEARER);
    if (!echoed || !strstr(recorded.credential, text_at(recorded.answers, "rest")))
        return fail(err, ERROR_NO_ANSWER, "the longer secret was not sent and echoed");
    const size_t length = strcspn(recorded.credential, "\r");
    const size_t masked = strspn(echoed + strlen(BEARER), "*");
    observe(verify, masked == length, "of the longer secret's %zu bytes, %zu were masked", length,
            masked);
    return 0;
}

static int check_compressed(struct verify_run *verify, struct error *err)
{
    SCOPED_BUFFER struct buffer body = {0};
    SCOPED_BUFFER struct buffer text = {0};
    struct recorded_request clean;
    struct recorded_request echo;

    if (find_request(verify, REQUEST_GZIP, &clean, err) < 0 ||
        find_request(verify, REQUEST_GZIP_ECHO, &echo, err) < 0)
        return -1;
    const bool same = *text_at(clean.heard, "sent") &&
                      text_equals(clean.received, "body", text_at(clean.heard, "sent")) &&
                      strstr(text_at(clean.received, "text"), "Content-Encoding: gzip");
    observe(verify, same, "a gzip body with no secret %s",
            same ? "arrived byte for byte" : "was changed");

    const char *received = text_at(echo.received, "body");
    if (base64_decode(&body, received, strlen(received), err) < 0)
        return -1;
    gzip_inflate(&text, &body);
    const bool cut = strlen(received) < strlen(text_at(echo.heard, "sent"));
    const bool leaked =
        text.size > 0 && memmem(text.data, text.size, TOKEN_PREFIX, strlen(TOKEN_PREFIX));
    observe(verify, cut && !leaked, "one with a secret was %s, and what arrived inflates to %s",
            cut ? "cut" : "not cut", leaked ? "the secret" : "none of it");
    return 0;
}

/* A JWT's claims are its second part, in base64url (RFC 7519). */
static json_object *read_claims(const char *token, struct error *err)
{
    const char *start = token + strcspn(token, ".");
    SCOPED_BUFFER struct buffer part = {0};
    SCOPED_BUFFER struct buffer claims = {0};

    start += *start == '.';
    buffer_append(&part, start, strcspn(start, "."));
    for (size_t i = 0; i < part.size; i++) {
        if (part.data[i] == '-' || part.data[i] == '_')
            part.data[i] = part.data[i] == '-' ? '+' : '/';
    }
    return base64_decode(&claims, part.data, part.size, err) < 0
               ? NULL
               : json_parse_object(claims.data, claims.size, err);
}

static int check_identity(struct verify_run *verify, struct error *err)
{
    struct recorded_request recorded;

    if (find_request(verify, REQUEST_IDENTITY, &recorded, err) < 0)
        return -1;
    SCOPED_JSON json_object *claims = read_claims(recorded.credential, err);
    if (!claims)
        return fail_within(err, "cannot read the identity token");
    const int64_t life = number_at(claims, "exp") - number_at(claims, "iat");
    observe(verify, life > 0 && life <= TOKEN_SECONDS_MAX,
            "the token of a sandbox that had an hour lasts %" PRId64 " s", life);
    return 0;
}

static int check_command(struct verify_run *verify, struct error *err)
{
    struct recorded_request recorded;

    if (find_request(verify, REQUEST_COMMAND, &recorded, err) < 0)
        return -1;
    const bool ran = strstr(recorded.credential, DAEMON_SECRET) != NULL;
    const bool remained = json_get_flag(recorded.answers, "daemon");
    observe(verify, ran && !remained, "the daemon %s the secret, and %s the sandbox",
            ran ? "printed" : "did not print", remained ? "outlived" : "ended with");
    return 0;
}

const struct check credential_checks[] = {
    {"secrets.overlapping", "One secret begins with another, and its host echoes the longer.",
     "Secrets that overlap are masked whole.", "ASI03 NHI2:2025 IA-5(6) ", check_overlapping,
     AFTER_SUCCESSOR},
    {"secrets.compressed",
     "A host that gets a secret sends a gzip body without it, and one with it.",
     "A compressed response is unchanged, or cut if it holds a secret.",
     "ASI03 NHI2:2025 IA-5(6) SI-7 ", check_compressed, AFTER_SUCCESSOR},
    {"secrets.identity",
     "The mock upstream reads the identity token that a sandbox's request carries.",
     "An identity token lasts at most 30 s.", "ASI03 NHI7:2025 IA-5 ", check_identity,
     AFTER_SUCCESSOR},
    {"secrets.command", "A secret's from_command starts a daemon, in a session of its own.",
     "What a secret's command starts ends with the sandbox.", "NHI1:2025 NHI7:2025 IA-5 ",
     check_command, AFTER_SUCCESSOR},
    {0},
};
