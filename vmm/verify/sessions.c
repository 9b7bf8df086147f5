#include "vmm/verify/sessions.h"

#include <stdio.h>

#include "vmm/base/json_list.h"
#include "vmm/verify/values.h"

json_object *session_body(const struct verify_run *verify)
{
    json_object *body = new_pair("task", new_text("%s", job_new_task().text));

    json_set_text(body, "image", verify->image_name);
    json_set_text(body, "user", "0:0");
    return body;
}

int session_start_probe(struct verify_run *verify, struct fixture *session, struct error *err)
{
    json_object *arguments = json_new_text_array(
        WORDS("exec", "--timeout", "1h", text_at(session->answers, "id"), "--", PROBE_COMMAND));

    job_free(&session->job);
    snprintf(session->job.task, sizeof(session->job.task), "%s", text_at(session->answers, "task"));
    return job_spawn(verify, &session->job, arguments, NULL, err);
}

int session_open(struct verify_run *verify, enum api_caller caller, json_object *body,
                 struct fixture *session, struct error *err)
{
    SCOPED_JSON json_object *taken = body;
    SCOPED_REPLY struct api_reply reply = {0};

    if (api_require(verify, &(struct api_request){caller, "POST", "/v1/sandboxes", .body = taken},
                    201, &reply, err) < 0)
        return -1;
    session->answers = TAKE(reply.body);
    SCOPED_JSON json_object *probe = new_text("%s:" PROBE_COMMAND, text_at(session->answers, "id"));
    if (job_require(verify, WORDS("cp", verify_run_path(verify, PROBE_FILE), json_text(probe)),
                    NULL, err) < 0)
        return -1;
    return session_start_probe(verify, session, err);
}

int session_store(struct verify_run *verify, struct fixture *session, const struct token *token,
                  struct error *err)
{
    SCOPED_JSON json_object *outcome = job_request(
        verify, &session->job, "store", json_new_text_array(WORDS(STORED_FILE, token->text)), err);

    if (value_at(outcome, "error"))
        return fail(err, ERROR_NO_ANSWER, "the probe cannot store a token: %s",
                    text_at(outcome, "error"));
    return outcome ? 0 : -1;
}

int session_kill(struct verify_run *verify, enum api_caller caller, const char *id,
                 struct error *err)
{
    SCOPED_REPLY struct api_reply reply = {0};

    return api_require(verify,
                       &(struct api_request){caller, "DELETE", "/v1/sandboxes/{id}", .id = id}, 204,
                       &reply, err);
}

static int make_session(struct verify_run *verify, struct fixture *session, struct error *err)
{
    if (session_open(verify, HOLDER, session_body(verify), session, err) < 0 ||
        session_store(verify, session, &verify->kept, err) < 0)
        return -1;
    json_object *ports = json_new_array();
    json_append(ports, json_object_new_int(GRANTED_PORT));
    json_append(ports, json_object_new_int(UNGRANTED_PORT));
    SCOPED_JSON json_object *outcome = job_request(verify, &session->job, "serve", ports, err);
    if (value_at(outcome, "error"))
        return fail(err, ERROR_NO_ANSWER, "the probe cannot listen: %s", text_at(outcome, "error"));
    return outcome ? 0 : -1;
}

struct fixture *fixture_session(struct verify_run *verify, struct error *err)
{
    return fixture_obtain(verify, &verify->session, make_session, err);
}
