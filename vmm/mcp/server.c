/* The server's loop: reads messages, starts queued calls, and reports progress and results. */
#include <errno.h>
#include <poll.h>
#include <stdio.h>
#include <sys/eventfd.h>

#include "vmm/base/fd.h"
#include "vmm/mcp/catalog.h"
#include "vmm/mcp/client.h"

/* Clients give up on a silent call, commonly after a minute. */
#define PROGRESS_INTERVAL (5 * SECOND)
/* With this much unread by the client, nothing more is read from it or started for it. */
#define BACKLOG_MAX (1 * MIB)
#define SHUTDOWN_TIMEOUT (10 * SECOND)

struct server {
    struct mcp_client client;
    struct fifo unread;
    struct mcp_line line;
    bool input_ended;
    int changed;
    int64_t deadline; /* set once it is shutting down */
};

static bool is_backed_up(const struct server *server)
{
    return fifo_size(&server->client.out.pending) > BACKLOG_MAX;
}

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
             stage == STAGE_AWAITING_APPROVAL ? pending->call.sandbox_id : "");
    json_set(params, "progressToken", json_object_get(pending->progress_token));
    json_set_int(params, "progress", ++pending->progress);
    json_set_text(params, "message", message);
    client_notify(client, "notifications/progress", params);
    pending->reported_stage = stage;
    pending->next_report_at = clock_now() + PROGRESS_INTERVAL;
}

static void finish(struct mcp_client *client, struct pending *pending)
{
    if (!pending->cancelled && pending->is_unknown)
        client_refuse(client, &pending->sender, RPC_INVALID_PARAMS, NULL, "Unknown tool: %s",
                      pending->call.name);
    else if (!pending->cancelled)
        client_answer(client, &pending->sender, TAKE(pending->call.outcome));
    client_release_batch(client, pending->sender.batch);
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

/* Answers ended calls, starts queued ones and reports progress. Returns when the next report is
 * due. */
static int64_t update_calls(struct server *server)
{
    struct mcp_client *client = &server->client;
    unsigned running = collect_calls(client);
    int64_t next = NO_DEADLINE;

    for (struct pending *each = client->calls; each && !is_backed_up(server); each = each->next) {
        if (each->call.stage == STAGE_QUEUED && running < client->settings->running_max) {
            mcp_call_start(&each->call, server->changed);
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

static void read_input(struct server *server)
{
    const size_t size = 64 * KIB;
    char *room = fifo_reserve(&server->unread, size);

    ssize_t count = input_stream_read(server->client.settings->input, room, size);
    if (count < 0 && (errno == EAGAIN || errno == EINTR))
        return;
    server->input_ended = count <= 0;
    /* The last line may lack its newline. */
    if (server->input_ended)
        *room = '\n';
    fifo_commit(&server->unread, server->input_ended ? 1 : (size_t)count);
}

static void take_lines(struct server *server)
{
    struct fifo *unread = &server->unread;

    while (fifo_size(unread) > 0 && !is_backed_up(server) && !server->deadline) {
        fifo_drop(unread, mcp_line_add(&server->line, fifo_front(unread), fifo_size(unread)));
        if (!server->line.ended)
            continue;
        client_receive(&server->client, &server->line);
        mcp_line_clear(&server->line);
    }
}

static void begin_shutdown(struct server *server)
{
    if (server->deadline)
        return;
    server->deadline = clock_now() + SHUTDOWN_TIMEOUT;
    for (struct pending *each = server->client.calls; each; each = each->next) {
        each->cancelled |= each->call.stage != STAGE_DONE;
        mcp_call_cancel(&each->call);
    }
    eventfd_write(server->changed, 1);
}

static int await_event(struct server *server, int64_t deadline, struct error *err)
{
    const struct mcp_settings *settings = server->client.settings;
    struct output_stream *out = &server->client.out;
    const bool reads = !server->deadline && !server->input_ended && !fifo_size(&server->unread);
    struct pollfd waits[] = {
        {reads ? settings->input : -1, POLLIN, 0},
        {out->broken ? -1 : settings->output, fifo_size(&out->pending) ? POLLOUT : 0, 0},
        {server->deadline ? -1 : settings->stop, POLLIN, 0},
        {server->changed, POLLIN, 0},
    };
    eventfd_t ignored;

    if (poll(waits, ARRAY_LEN(waits), clock_poll_timeout(deadline)) < 0)
        return errno == EINTR ? 0 : fail_errno(err, "cannot wait for the client");
    eventfd_read(server->changed, &ignored);
    out->broken |= (waits[1].revents & (POLLERR | POLLHUP | POLLNVAL)) != 0;
    if (waits[2].revents)
        begin_shutdown(server);
    if (output_stream_write(out, err) < 0)
        return -1;
    if (waits[0].revents)
        read_input(server);
    return 0;
}

static void run(struct server *server)
{
    struct mcp_client *client = &server->client;

    for (;;) {
        take_lines(server);
        if ((server->input_ended && !fifo_size(&server->unread)) || client->out.broken ||
            client->failure.code)
            begin_shutdown(server);
        int64_t next = update_calls(server);
        const bool has_work = client->calls || fifo_size(&client->out.pending) > 0;
        if (server->deadline && (!has_work || clock_now() >= server->deadline))
            return;
        struct error err;
        if (await_event(server, server->deadline ? server->deadline : next, &err) < 0)
            client->failure = err;
    }
}

int mcp_serve(const struct mcp_settings *settings, struct error *err)
{
    struct server server = {.client = {settings, .out.fd = settings->output},
                            .changed = eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK)};

    if (server.changed < 0)
        return fail_errno(err, "cannot start the server");
    server.client.catalog = mcp_catalog(settings->common->policy);
    run(&server);
    if (server.client.calls)
        return fail(err, ERROR_CALLS_REMAIN,
                    "a call did not stop in time, and ends with this process");
    json_release(&server.client.catalog);
    output_stream_close(&server.client.out);
    fifo_free(&server.unread);
    mcp_line_clear(&server.line);
    fd_close(&server.changed);
    *err = server.client.failure;
    return err->code ? -1 : 0;
}
