/* GET /v1/sandboxes/ID/logs: what its commands wrote while no client was attached. */
#include <string.h>

#include "vmm/protocol/guest_text.h"
#include "vmm/server/api/native/body.h"
#include "vmm/server/api/native/events.h"
#include "vmm/server/api/native/routes.h"
#include "vmm/server/api/native/sandbox_routes.h"

/* Memory for each byte of output: itself, and its escaped and base64 forms. */
#define HELD_PER_BYTE 8

static int reply_at_once(struct exchange *x, const struct session *session, struct attachment *logs,
                         struct error *err)
{
    SCOPED_BUFFER struct buffer out = {0};
    SCOPED_BUFFER struct buffer errors = {0};
    bool truncated = false;
    struct frame frame;

    for (int event;
         (event = attachment_next(logs, &frame, NO_DEADLINE, err)) != ATTACHMENT_ENDED;) {
        truncated |= event == ATTACHMENT_GAP;
        if (event == ATTACHMENT_GAP || event == ATTACHMENT_IDLE)
            continue;
        if (event < 0 || exchange_hold(x, HELD_PER_BYTE * frame.size, err) < 0)
            return -1;
        buffer_append(event == ATTACHMENT_STDOUT ? &out : &errors, frame.data, frame.size);
    }
    json_object *answer = json_new_object();
    json_set_text(answer, "id", session->entry.id);
    json_set_text(answer, "state", sandbox_state_name(session->entry.state));
    json_set_bytes(answer, "stdout", out.data ? out.data : "", out.size);
    json_set_bytes(answer, "stderr", errors.data ? errors.data : "", errors.size);
    json_set_flag(answer, "stdout_truncated", truncated);
    json_set_flag(answer, "stderr_truncated", truncated);
    exchange_reply_json(x, 200, answer);
    return 0;
}

int route_sandbox_logs(struct http_call *call, struct error *err)
{
    const char *follow = exchange_query(call->x, "follow");
    const bool follows = follow && !strcmp(follow, "true");
    SCOPED_SESSION struct session session = SESSION_NONE;
    SCOPED_ATTACHMENT struct attachment logs = ATTACHMENT_NONE;

    if (query_check(call->x, FIELDS("follow"), err) < 0)
        return -1;
    if (follow && !follows && strcmp(follow, "false") != 0)
        return fail(err, ERROR_BAD_REQUEST, "follow: it must be true or false");
    /* An admin who reads another key's log does not wake the sandbox. */
    if (sandbox_routes_find_to_manage(call, false, &session, err) < 0 ||
        (session.tenant &&
         sandboxes_wake_for(exchange_peer(call->x), exchange_gone(call->x), &session, err) < 0))
        return -1;
    if (!session.entry.is_session)
        return fail(err, ERROR_CONFLICT, "this is a run: its output is at /v1/runs/ID/logs");
    json_object *request = json_new_object();
    json_set_flag(request, "follow", follows);
    if (attachment_open(&logs, &CLIENT_OF(&session.entry, exchange_gone(call->x)), "logs", request,
                        err) < 0)
        return sandboxes_explain(&session, err);
    if (!follows)
        return reply_at_once(call->x, &session, &logs, err) < 0 ? sandboxes_explain(&session, err)
                                                                : 0;
    sessions_mark_stream(&session);
    return events_send_log(call, &logs, err);
}
