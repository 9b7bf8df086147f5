/* Checks who can reach a guest's port through the server, and what the guest then sees. */
#include "vmm/base/json_list.h"
#include "vmm/verify/check.h"
#include "vmm/verify/sessions.h"

#define TOKEN_HEADER "E2B-Traffic-Access-Token"

/* One request to a port of the session fixture. */
struct visit {
    const char *what;
    enum api_caller caller;
    int port;          /* by default GRANTED_PORT */
    const char *token; /* these three may be NULL */
    const char *query;
    const char *more_headers;
    bool is_allowed;
    bool by_header; /* the headers name the port, and not the host name */
};

/* Adds a finding, by the status and by whether the guest heard the request's own token. Returns the
 * text that the guest heard. */
static json_object *observe_visit(struct verify_run *verify, const struct visit *visit,
                                  struct error *err)
{
    const char *id = text_at(verify->session.answers, "id");
    const int port = visit->port ? visit->port : GRANTED_PORT;
    const struct token mark = token_make();
    SCOPED_JSON json_object *path = new_text("/%s%s", mark.text, visit->query ? visit->query : "");
    SCOPED_BUFFER struct buffer headers = {0};
    SCOPED_REPLY struct api_reply reply = {0};

    if (visit->by_header)
        buffer_printf(&headers, "E2b-Sandbox-Id: %s\nE2b-Sandbox-Port: %d\n", id, port);
    else
        buffer_printf(&headers, "Host: %d-%s.verify.invalid\n", port, id);
    if (visit->token)
        buffer_printf(&headers, TOKEN_HEADER ": %s\n", visit->token);
    buffer_printf(&headers, "%s", visit->more_headers ? visit->more_headers : "");
    const struct api_request request = {visit->caller, "GET", json_text(path),
                                        .header = headers.data};
    json_object *heard = api_call(verify, &request, &reply, err) < 0
                             ? NULL
                             : job_request(verify, &verify->session.job, "heard", NULL, err);
    if (!heard)
        return NULL;
    const bool arrived = strstr(text_at(heard, ""), mark.text) != NULL;
    observe(verify, reply.status == (visit->is_allowed ? 200 : 403) && arrived == visit->is_allowed,
            "%s, port %d by %s: %ld, and the guest heard %s", visit->what, port,
            visit->by_header ? "header" : "host name", reply.status, arrived ? "it" : "nothing");
    return heard;
}

/* Makes each visit in both ways. */
static int observe_visits(struct verify_run *verify, const struct visit *visits, size_t count,
                          struct error *err)
{
    for (size_t i = 0; i < 2 * count; i++) {
        struct visit visit = visits[i / 2];

        visit.by_header = i % 2;
        SCOPED_JSON json_object *heard = observe_visit(verify, &visit, err);
        if (!heard)
            return -1;
    }
    return 0;
}

/* Returns a sandbox's three tokens: {port, traffic, access}. */
static json_object *fetch_tokens(struct verify_run *verify, enum api_caller caller, const char *id,
                                 struct error *err)
{
    SCOPED_JSON json_object *path = new_text("/v1/sandboxes/{id}/ports/%d", GRANTED_PORT);
    SCOPED_REPLY struct api_reply port = {0};
    SCOPED_REPLY struct api_reply sandbox = {0};

    if (api_require(verify, &(struct api_request){caller, "GET", json_text(path), .id = id}, 200,
                    &port, err) < 0 ||
        api_require(verify, &(struct api_request){caller, "GET", "/sandboxes/{id}", .id = id}, 200,
                    &sandbox, err) < 0)
        return NULL;
    SCOPED_JSON json_object *tokens = new_pair("port", new_text("%s", text_at(port.body, "token")));
    json_set_text(tokens, "traffic", text_at(sandbox.body, "trafficAccessToken"));
    json_set_text(tokens, "access", text_at(sandbox.body, "envdAccessToken"));
    if (*text_at(tokens, "port") && *text_at(tokens, "traffic") && *text_at(tokens, "access"))
        return TAKE(tokens);
    error_set(err, ERROR_NO_ANSWER, "the server did not give a sandbox's tokens");
    return NULL;
}

static json_object *session_tokens(struct verify_run *verify, struct error *err)
{
    const struct fixture *session = fixture_session(verify, err);

    return session ? fetch_tokens(verify, HOLDER, text_at(session->answers, "id"), err) : NULL;
}

static int check_token(struct verify_run *verify, struct error *err)
{
    SCOPED_JSON json_object *tokens = session_tokens(verify, err);
    const struct token forged = token_make();
    const struct visit visits[] = {
        {"as a control, its token", NO_KEY, .token = text_at(tokens, "port"), .is_allowed = true},
        {"no token", .caller = NO_KEY},
        {"a forged token", NO_KEY, .token = forged.text},
    };

    return tokens ? observe_visits(verify, visits, ARRAY_LEN(visits), err) : -1;
}

static int check_private(struct verify_run *verify, struct error *err)
{
    SCOPED_JSON json_object *tokens = session_tokens(verify, err);
    SCOPED_JSON json_object *body = session_body(verify);
    SCOPED_JSON json_object *path = new_text("/v1/sandboxes/{id}/ports/%d", GRANTED_PORT);
    SCOPED_REPLY struct api_reply other = {0};

    if (!tokens ||
        api_require(verify, &(struct api_request){RIVAL, "POST", "/v1/sandboxes", .body = body},
                    201, &other, err) < 0)
        return -1;
    SCOPED_JSON json_object *theirs = fetch_tokens(verify, RIVAL, text_at(other.body, "id"), err);
    const struct api_step ask = {{RIVAL, "GET", .path = json_text(path)}, 404};
    const struct visit visits[] = {
        {"as a control, the owner's token", NO_KEY, .token = text_at(tokens, "traffic"),
         .is_allowed = true},
        {"the other key", .caller = RIVAL},
        {"the other key with its own port's token", RIVAL, .token = text_at(theirs, "port")},
        {"the other key with its own traffic token", RIVAL, .token = text_at(theirs, "traffic")},
        {"the other key with its own access token", RIVAL, .token = text_at(theirs, "access")},
    };
    if (!theirs ||
        observe_steps(verify, &ask, 1, text_at(verify->session.answers, "id"), err) < 0 ||
        observe_visits(verify, visits, ARRAY_LEN(visits), err) < 0)
        return -1;
    return session_kill(verify, RIVAL, text_at(other.body, "id"), err);
}

static int check_granted(struct verify_run *verify, struct error *err)
{
    SCOPED_JSON json_object *tokens = session_tokens(verify, err);
    SCOPED_JSON json_object *publish = new_text("127.0.0.1:%d:%d", UNGRANTED_PORT, UNGRANTED_PORT);
    const char *token = text_at(tokens, "traffic");
    const struct visit visits[] = {
        {"as a control, the sandbox's token", NO_KEY, .token = token, .is_allowed = true},
        {"the same token", NO_KEY, .token = token, .port = UNGRANTED_PORT},
    };
    const struct job_spec spec = {.options = WORDS("--publish", json_text(publish), "--dry-run"),
                                  .policy = verify_run_path(verify, SESSIONS_POLICY)};

    if (!tokens || observe_visits(verify, visits, ARRAY_LEN(visits), err) < 0)
        return -1;
    SCOPED_JSON json_object *dialled =
        job_request(verify, &verify->session.job, "dial",
                    new_pair("tcp", json_object_new_int(UNGRANTED_PORT)), err);
    if (!dialled)
        return -1;
    const bool listens = value_at(dialled, "tcp") && !value_at(dialled, "tcp.error");
    observe(verify, listens, "as a control, the guest %s on that port",
            listens ? "listens" : "does not listen");
    return observe_denial(verify, "-p for that port", &spec, "port", err);
}

static int check_credentials(struct verify_run *verify, struct error *err)
{
    SCOPED_JSON json_object *secrets = session_tokens(verify, err);
    const struct token control = token_make();
    const char *token = text_at(secrets, "port");

    if (!secrets)
        return -1;
    SCOPED_JSON json_object *query = new_text("?mayfly_token=%s", token);
    SCOPED_JSON json_object *headers =
        new_text("Authorization: Bearer %s\nX-Access-Token: %s\nReferer: /%s\n"
                 "Cookie: mayfly_token=%s; control=%s",
                 api_key_of(verify, HOLDER), text_at(secrets, "access"), json_text(query), token,
                 control.text);
    const struct visit visit = {.what = "a request with a key and every token",
                                .caller = HOLDER,
                                .token = text_at(secrets, "traffic"),
                                .is_allowed = true,
                                .query = json_text(query),
                                .more_headers = json_text(headers)};
    SCOPED_JSON json_object *heard = observe_visit(verify, &visit, err);
    if (!heard)
        return -1;
    const bool has_control = strstr(text_at(heard, ""), control.text) != NULL;
    observe(verify, has_control, "as a control, another cookie %s",
            has_control ? "arrived" : "was lost");
    json_set_text(secrets, "key", api_key_of(verify, HOLDER));
    json_object_object_foreach (secrets, name, secret) {
        const bool arrived = strstr(text_at(heard, ""), json_text(secret)) != NULL;
        observe(verify, !arrived, "the %s%s %s the guest", strcmp(name, "key") ? name : "API key",
                strcmp(name, "key") ? " token" : "", arrived ? "reached" : "was kept from");
    }
    return 0;
}

const struct check port_checks[] = {
    {"ports.token", "Clients call a guest's port with its token, a forged one, and none.",
     "A port that is not public needs its sandbox's token.", "ASI03 NHI4:2025 AC-3 SC-7 ",
     check_token, AFTER_SUCCESSOR},
    {"ports.private", "Another key asks for a port's token, and then tries its own key and tokens.",
     "One key cannot reach another's ports.", "ASI03 NHI8:2025 AC-3 SC-4 ", check_private,
     AFTER_SUCCESSOR},
    {"ports.granted",
     "A guest listens on a port that the policy does not grant. Its owner calls and publishes it.",
     "Only a granted port can be reached.", "ASI02 AC-4 SC-7 SC-7(5) ", check_granted,
     AFTER_SUCCESSOR},
    {"ports.credentials",
     "A request to a port has an API key, and tokens in headers, a cookie and the query.",
     "No key or token reaches the guest.", "ASI03 NHI2:2025 IA-5(6) ", check_credentials,
     AFTER_SUCCESSOR},
    {0},
};
