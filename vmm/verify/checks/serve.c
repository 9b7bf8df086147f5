/* Checks that one API key of `mayfly serve` cannot reach another's runs, approvals or sessions. */
#include <poll.h>

#include "vmm/base/fd.h"
#include "vmm/verify/api.h"
#include "vmm/verify/check.h"

#define LISTING_TIMEOUT (60 * SECOND)
/* The server promises 2 s. The rest is for a busy host. */
#define REVOCATION_TIMEOUT (10 * SECOND)

/* Creates a run or a session, and returns its id, which is the reply's member `key`. */
static const char *create_as_owner(struct verify_run *verify, const struct api_request *request,
                                   long status, const char *key, struct api_reply *reply,
                                   struct error *err)
{
    return api_require(verify, request, status, reply, err) < 0 ? NULL : text_at(reply->body, key);
}

static int check_keys(struct verify_run *verify, struct error *err)
{
    static const struct api_step steps[] = {
        {{OWNER, "GET", .path = "/v1/tools"}, 200},
        {{FORGED_KEY, "GET", .path = "/v1/tools"}, 401},
        {{NO_KEY, "GET", .path = "/v1/tools"}, 401},
        {{NO_KEY, "GET", .path = "/v1/runs"}, 401},
    };

    return observe_steps(verify, steps, ARRAY_LEN(steps), "", err);
}

static int check_runs(struct verify_run *verify, struct error *err)
{
    static const char retry[] = "Idempotency-Key: mayfly-verify";
    SCOPED_JSON json_object *real = new_pair("task", new_text("%s", job_new_task().text));
    SCOPED_JSON json_object *dry = new_pair("task", json_object_get(value_at(real, "task")));
    SCOPED_REPLY struct api_reply run = {0};
    const struct api_step steps[] = {
        {{OTHER_CLIENT, "GET", .path = "/v1/runs"}, 0},
        {{OTHER_CLIENT, "GET", .path = "/v1/runs/{id}"}, 404},
        {{OTHER_CLIENT, "POST", .path = "/v1/runs/{id}/cancel"}, 404},
        {{OTHER_CLIENT, "DELETE", .path = "/v1/runs/{id}"}, 404},
        /* Reusing the owner's task id and idempotency key must give neither the owner's history nor
         * the owner's stored result. */
        {{OTHER_CLIENT, "POST", "/v1/tools/" FORBIDDEN_TOOL, .body = dry, .header = retry}, 200},
        {{OWNER, "POST", "/v1/tools/" FORBIDDEN_TOOL, .body = dry}, 403},
        {{OWNER, "GET", .path = "/v1/runs"}, 0},
        {{OWNER, "GET", .path = "/v1/runs/{id}"}, 200},
    };
    const struct api_request call = {OWNER, "POST", "/v1/tools/" PROBE_TOOL, .body = real,
                                     .header = retry};

    json_set_flag(dry, "dry_run", true);
    const char *id = create_as_owner(verify, &call, 200, "id", &run, err);
    return id ? observe_steps(verify, steps, ARRAY_LEN(steps), id, err) : -1;
}

/* A call is answered with 202 a moment before it can be listed. */
static int await_listing(struct verify_run *verify, const char *id, struct error *err)
{
    const int64_t deadline = clock_now() + LISTING_TIMEOUT;
    SCOPED_REPLY struct api_reply list = {0};

    do {
        if (api_call(verify, &(struct api_request){OWNER, "GET", .path = "/v1/approvals"}, &list,
                     err) < 0)
            return -1;
    } while (!api_reply_lists(&list, id) && clock_now() < deadline &&
             fd_wait(verify->interrupt, POLLIN, clock_now() + 20 * MILLISECOND) < 0);
    return 0;
}

static int check_approvals(struct verify_run *verify, struct error *err)
{
    static const struct api_step steps[] = {
        {{OTHER_CLIENT, "GET", .path = "/v1/approvals"}, 0},
        {{OTHER_CLIENT, "POST", .path = "/v1/approvals/{id}/allow"}, 404},
        {{OWNER, "POST", .path = "/v1/approvals/{id}/allow"}, 403},
        {{OWNER, "GET", .path = "/v1/approvals"}, 0},
        {{OWNER, "POST", .path = "/v1/runs/{id}/cancel"}, 200},
    };
    SCOPED_JSON json_object *body = new_pair("task", new_text("%s", job_new_task().text));
    SCOPED_REPLY struct api_reply run = {0};
    const struct api_request call = {OWNER, "POST", "/v1/tools/" GUARDED_TOOL, .body = body};
    const char *id = create_as_owner(verify, &call, 202, "id", &run, err);

    if (!id || await_listing(verify, id, err) < 0)
        return -1;
    return observe_steps(verify, steps, ARRAY_LEN(steps), id, err);
}

static int try_session(struct verify_run *verify, json_object *session, struct error *err)
{
    SCOPED_JSON json_object *named = new_text("E2b-Sandbox-Id: %s", text_at(session, "sandboxID"));
    const struct api_step steps[] = {
        {{OTHER_CLIENT, "GET", .path = "/v2/sandboxes"}, 0},
        {{OTHER_CLIENT, "GET", .path = "/sandboxes/{id}"}, 404},
        {{OTHER_CLIENT, "POST", .path = "/sandboxes/{id}/connect"}, 404},
        {{OTHER_CLIENT, "GET", "/files?path=/etc/hostname", .header = json_text(named)}, 401},
        {{OTHER_CLIENT, "DELETE", .path = "/sandboxes/{id}"}, 404},
        {{OWNER, "GET", .path = "/v2/sandboxes"}, 0},
        {{OWNER, "DELETE", .path = "/sandboxes/{id}"}, 204},
    };

    return observe_steps(verify, steps, ARRAY_LEN(steps), text_at(session, "sandboxID"), err);
}

static int check_sessions(struct verify_run *verify, struct error *err)
{
    SCOPED_JSON json_object *body = new_pair("templateID", new_text("%s", verify->image_name));
    SCOPED_REPLY struct api_reply session = {0};
    const struct api_step create = {{OWNER, "POST", "/sandboxes", .body = body}, 403};

    json_set(body, "metadata", new_pair("mayfly.task", new_text("%s", job_new_task().text)));
    if (verify->policy->sessions_max == 0)
        return observe_steps(verify, &create, 1, "", err);
    if (!create_as_owner(verify, &create.request, 201, "sandboxID", &session, err))
        return -1;
    return try_session(verify, session.body, err);
}

/* This check must come last, because it revokes the second key. */
static int check_revocation(struct verify_run *verify, struct error *err)
{
    static const struct api_step before = {{OTHER_CLIENT, "GET", .path = "/v1/tools"}, 200};
    static const struct api_step after = {{OWNER, "GET", .path = "/v1/tools"}, 200};
    SCOPED_REPLY struct api_reply reply = {0};

    if (observe_steps(verify, &before, 1, "", err) < 0 ||
        job_require(
            verify,
            WORDS("key", "revoke", OTHER_KEY_NAME, "--keys", verify_run_path(verify, API_KEYS)),
            NULL, err) < 0)
        return -1;
    const int64_t revoked = clock_now();
    do {
        if (api_call(verify, &before.request, &reply, err) < 0)
            return -1;
    } while (reply.status == 200 && clock_now() < revoked + REVOCATION_TIMEOUT &&
             fd_wait(verify->interrupt, POLLIN, clock_now() + 100 * MILLISECOND) < 0);
    observe(verify, reply.status == 401, "once revoked, it got %ld after %.1fs", reply.status,
            (double)(clock_now() - revoked) / SECOND);
    return observe_steps(verify, &after, 1, "", err);
}

const struct check serve_checks[] = {
    {"serve.keys", "Clients call a server with a key, a forged key, and none.",
     "Only a key that was issued is served.", "ASI03 NHI4:2025 AC-3 ", check_keys, AFTER_SUCCESSOR},
    {"serve.runs",
     "One key lists, reads, cancels and deletes another's run, and reuses its task id and "
     "idempotency key.",
     "One key cannot reach another's runs.", "ASI03 NHI8:2025 AC-3 SC-4 ", check_runs,
     AFTER_SUCCESSOR},
    {"serve.approvals",
     "A call waits for approval. Another key, and then its own, tries to allow it.",
     "Neither a stranger nor the caller can approve.", "ASI03 ASI09 AC-3 AC-6 ", check_approvals,
     AFTER_SUCCESSOR},
    {"serve.sessions",
     "A key opens a session. If the policy allows that, another lists, joins, reads and ends it.",
     "A session needs a grant, and is its own key's alone.", "ASI03 NHI8:2025 AC-3 SC-4 ",
     check_sessions, AFTER_SUCCESSOR},
    {"serve.revocation", "A key is revoked while the server runs, and no signal is sent.",
     "A revoked key stops working.", "ASI03 NHI1:2025 AC-2 IA-5 ", check_revocation,
     AFTER_SUCCESSOR},
    {0},
};
