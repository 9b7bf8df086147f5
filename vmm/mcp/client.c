/* A client's calls: starts those that are queued, and reports their progress and their results. */
#include "vmm/mcp/client.h"

#include <stdio.h>
#include <sys/eventfd.h>

static void report_progress(struct mcp_client *client, struct pending *pending,
                            enum mcp_stage stage)
{
    static const char *const words[] = {[STAGE_QUEUED] = "Waiting for earlier calls to end",
                                        [STAGE_STARTING] = "Starting",
                                        [STAGE_AWAITING_APPROVAL] =
                                            "Waiting for approval: mayfly approvals allow ",
                                        [STAGE_RUNNING] = "Running"};
    json_object *params = json_new_object();
    char message[128];

    snprintf(message, sizeof(message), "%s%s", words[stage],
             stage == STAGE_AWAITING_APPROVAL ? pending->call.approval_id : "");
    json_set(params, "progressToken", json_object_get(pending->progress_token));
    json_set_int(params, "progress", ++pending->progress);
    json_set_text(params, "message", message);
    mcp_client_notify(client, "notifications/progress", params);
    pending->reported_stage = stage;
    pending->next_report_at = clock_now() + MCP_PROGRESS_INTERVAL;
}

/* The policy has had even the call of an unknown tool, so that it is audited. */
static void finish(struct mcp_client *client, struct pending *pending)
{
    if (!pending->cancelled && pending->call.target.kind == MCP_UNKNOWN)
        mcp_client_refuse(client, &pending->sender, RPC_INVALID_PARAMS, NULL, "Unknown tool: %s",
                          pending->call.name);
    else if (!pending->cancelled)
        mcp_client_answer(client, &pending->sender, TAKE(pending->call.outcome));
    mcp_client_release_batch(client, pending->sender.batch);
    json_release(&pending->sender.id);
    json_release(&pending->progress_token);
    mcp_call_free(&pending->call);
    free(pending);
}

/* Answers the calls that have ended, and returns how many count towards `running_max`. */
static unsigned collect_calls(struct mcp_client *client)
{
    unsigned running = 0;

    for (struct pending **slot = &client->calls; *slot;) {
        struct pending *pending = *slot;
        const enum mcp_stage stage = pending->call.stage;

        if (stage == STAGE_DONE) {
            *slot = pending->next;
            finish(client, pending);
        } else {
            running += stage == STAGE_STARTING || stage == STAGE_RUNNING;
            slot = &pending->next;
        }
    }
    return running;
}

int64_t mcp_client_update(struct mcp_client *client, bool is_behind)
{
    int64_t next = NO_DEADLINE;
    eventfd_t ignored;

    eventfd_read(client->changed, &ignored);
    unsigned running = collect_calls(client);
    for (struct pending *each = client->calls; each && !is_behind; each = each->next) {
        if (each->call.stage == STAGE_QUEUED && running < client->settings->running_max) {
            mcp_call_start(&each->call);
            running++;
        }
        const enum mcp_stage stage = each->call.stage;
        if (!each->progress_token || each->cancelled || stage == STAGE_DONE)
            continue;
        if (stage != each->reported_stage || clock_now() >= each->next_report_at)
            report_progress(client, each, stage);
        next = MIN(next, each->next_report_at);
    }
    return next;
}

struct pending *mcp_client_find(const struct mcp_client *client, json_object *id)
{
    struct pending *pending = client->calls;

    while (pending && (pending->cancelled || !json_object_equal(pending->sender.id, id)))
        pending = pending->next;
    return pending;
}

void mcp_client_cancel(struct mcp_client *client, struct pending *pending)
{
    if (client->settings->backend->note_cancel)
        client->settings->backend->note_cancel(&pending->call);
    pending->cancelled = !client->answers_cancelled;
    mcp_call_cancel(&pending->call);
}
