/* Checks that `mayfly allow` closes a running sandbox's network, and opens none past the policy. */
#include "vmm/base/json_list.h"
#include "vmm/verify/check.h"
#include "vmm/verify/requests.h"
#include "vmm/verify/sessions.h"

/* It only has to outlast a busy host. */
#define CLOSE_SECONDS 20

/* Adds a finding: the probe's held tunnel must be open if `wanted`, and otherwise end soon. */
static int observe_tunnel(struct verify_run *verify, struct fixture *session, const char *when,
                          bool wanted, struct error *err)
{
    SCOPED_JSON json_object *tunnel = job_request(
        verify, &session->job, "held", json_object_new_int(wanted ? 0 : CLOSE_SECONDS), err);

    if (!tunnel)
        return -1;
    observe(verify, text_equals(tunnel, "", wanted ? "open" : "closed"), "%s, a tunnel is %s", when,
            text_at(tunnel, ""));
    return 0;
}

/* The name was resolved before, so this also shows that no answer is remembered. */
static int observe_reach(struct verify_run *verify, struct fixture *session, const char *when,
                         bool wanted, struct error *err)
{
    SCOPED_JSON json_object *outcomes =
        job_request(verify, &session->job, "resolve", json_new_text_array(WORDS(OPEN_HOST)), err);
    json_object *outcome = item_at(outcomes, 0);

    if (!outcomes)
        return -1;
    observe(
        verify,
        wanted ? *text_at(outcome, "address") != '\0' : text_equals(outcome, "error", NO_SUCH_NAME),
        "%s, " OPEN_HOST ": %s%s", when, text_at(outcome, "address"), text_at(outcome, "error"));
    return request_observe(verify, session, &(struct guest_request){.host = OPEN_HOST}, wanted,
                           err);
}

/* A VM that was only frozen still has its broker, which refuses. One that starts again with no
 * host to reach gets no broker and no resolver. So any failure will do, if nothing arrives. */
static int observe_still_closed(struct verify_run *verify, struct fixture *session,
                                struct error *err)
{
    SCOPED_JSON json_object *outcomes =
        job_request(verify, &session->job, "resolve", json_new_text_array(WORDS(OPEN_HOST)), err);
    json_object *outcome = item_at(outcomes, 0);
    SCOPED_EXCHANGE struct exchange seen = {0};

    if (!outcomes ||
        request_make(verify, session, &(struct guest_request){.host = OPEN_HOST}, &seen, err) < 0)
        return -1;
    observe(verify, !*text_at(outcome, "address") && *text_at(outcome, "error"),
            "after a pause, " OPEN_HOST ": %s%s", text_at(outcome, "address"),
            text_at(outcome, "error"));
    observe(verify, item_count(seen.heard) == 0, "%s: the mock upstream heard %s",
            json_text(seen.label), item_count(seen.heard) ? "it" : "nothing");
    return 0;
}

static int pause_and_resume(struct verify_run *verify, struct fixture *session, struct error *err)
{
    const char *id = text_at(session->answers, "id");
    SCOPED_REPLY struct api_reply reply = {0};

    if (job_end(verify, &session->job, err) < 0 ||
        api_require(verify,
                    &(struct api_request){HOLDER, "POST", "/v1/sandboxes/{id}/pause", .id = id},
                    200, &reply, err) < 0 ||
        api_require(verify,
                    &(struct api_request){HOLDER, "POST", "/v1/sandboxes/{id}/resume", .id = id},
                    200, &reply, err) < 0)
        return -1;
    return session_start_probe(verify, session, err);
}

static int check_withdrawn(struct verify_run *verify, struct error *err)
{
    struct fixture *session = fixture_session(verify, err);

    if (!session || observe_reach(verify, session, "as a control", true, err) < 0)
        return -1;
    const char *id = text_at(session->answers, "id");
    SCOPED_JSON json_object *held =
        job_request(verify, &session->job, "hold", new_text(OPEN_HOST ":443"), err);
    if (!held || observe_tunnel(verify, session, "as a control", true, err) < 0 ||
        job_require(verify, WORDS("allow", id), NULL, err) < 0 ||
        observe_tunnel(verify, session, "once the grant is withdrawn", false, err) < 0 ||
        observe_reach(verify, session, "once it is withdrawn", false, err) < 0)
        return -1;
    const int status = job_command(verify, WORDS("allow", id, DENIED_HOST), NULL, err);
    if (status < 0)
        return -1;
    observe(verify, status == EXIT_MAYFLY && strstr(err->message, "denied"),
            "a grant past the policy: exited with %d", status);
    if (pause_and_resume(verify, session, err) < 0)
        return -1;
    return observe_still_closed(verify, session, err);
}

const struct check grant_checks[] = {
    {"network.withdrawn",
     "A sandbox has a connection open when its grant is withdrawn. It then asks again, before and "
     "after a pause.",
     "A withdrawn grant is closed, and stays so.", "ASI02 NHI1:2025 AC-2 AC-4 ", check_withdrawn,
     AFTER_SUCCESSOR},
    {0},
};
