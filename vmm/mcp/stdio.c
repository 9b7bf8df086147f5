#include "vmm/mcp/stdio.h"

#include <errno.h>
#include <poll.h>
#include <string.h>
#include <sys/eventfd.h>

#include "vmm/base/document.h"
#include "vmm/base/fd.h"
#include "vmm/mcp/lines.h"
#include "vmm/mcp/local.h"

/* With this much unread by the client, nothing more is read from it or started for it. */
#define BACKLOG_MAX (1 * MIB)
#define SHUTDOWN_TIMEOUT (10 * SECOND)

struct server {
    struct mcp_client client;
    const struct mcp_stdio *options;
    struct output_stream out;
    struct error failure; /* has a code once the output has failed */
    struct fifo unread;
    struct mcp_line line;
    bool input_ended;
    int64_t deadline; /* set once it is shutting down */
};

static bool is_backed_up(const struct server *server)
{
    return fifo_size(&server->out.pending) > BACKLOG_MAX;
}

static void send_line(struct mcp_client *client, json_object *message)
{
    struct server *server = CONTAINER_OF(client, struct server, client);
    size_t size;
    const char *text = json_format(message, false, &size);
    struct error err;

    if (output_stream_put(&server->out, text, size, &err) < 0 ||
        output_stream_put(&server->out, "\n", 1, &err) < 0)
        server->failure = err;
    json_release(&message);
}

static void receive_line(struct mcp_client *client, const struct mcp_line *line)
{
    const struct buffer *text = &line->text;
    SCOPED_JSON json_object *id = mcp_line_id(line);
    SCOPED_JSON json_object *message = NULL;
    const struct sender sender = {.id = id};
    struct error err;

    if (line->too_long)
        mcp_client_refuse(client, &sender, RPC_INVALID_REQUEST, NULL,
                          "the message is over %s: pass large data as a file",
                          units_format_size(MCP_MESSAGE_MAX).text);
    else if (text->size == 0 || strspn(text->data, " \t\r") == text->size)
        return;
    else if (document_parse_utf8(text->data, text->size, &message, &err) < 0)
        mcp_client_refuse(client, &sender, RPC_PARSE_ERROR, NULL,
                          "the message is not valid JSON: %s", err.message);
    else
        mcp_client_receive(client, message);
}

static void read_input(struct server *server)
{
    const size_t size = 64 * KIB;
    char *room = fifo_reserve(&server->unread, size);

    ssize_t count = input_stream_read(server->options->input, room, size);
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
        receive_line(&server->client, &server->line);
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
}

static int await_event(struct server *server, int64_t deadline, struct error *err)
{
    const struct mcp_stdio *options = server->options;
    struct output_stream *out = &server->out;
    const bool reads = !server->deadline && !server->input_ended && !fifo_size(&server->unread);
    struct pollfd waits[] = {
        {reads ? options->input : -1, POLLIN, 0},
        {out->broken ? -1 : options->output, fifo_size(&out->pending) ? POLLOUT : 0, 0},
        {server->deadline ? -1 : options->stop, POLLIN, 0},
        {server->client.changed, POLLIN, 0},
    };

    if (poll(waits, ARRAY_LEN(waits), clock_poll_timeout(deadline)) < 0)
        return errno == EINTR ? 0 : fail_errno(err, "cannot wait for the client");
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
        if ((server->input_ended && !fifo_size(&server->unread)) || server->out.broken ||
            server->failure.code)
            begin_shutdown(server);
        int64_t next = mcp_client_update(client, is_backed_up(server));
        const bool has_work = client->calls || fifo_size(&server->out.pending) > 0;
        if (server->deadline && (!has_work || clock_now() >= server->deadline))
            return;
        struct error err;
        if (await_event(server, server->deadline ? server->deadline : next, &err) < 0)
            server->failure = err;
    }
}

int mcp_serve_stdio(const struct mcp_stdio *options, struct error *err)
{
    struct mcp_local local = mcp_local_new(options);
    struct server server = {
        .client = {&local.settings, send_line, .changed = eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK)},
        .options = options,
        .out.fd = options->output};

    if (server.client.changed < 0)
        return fail_errno(err, "cannot start the server");
    run(&server);
    if (server.client.calls)
        return fail(err, ERROR_CALLS_REMAIN,
                    "a call did not stop in time, and ends with this process");
    output_stream_close(&server.out);
    fifo_free(&server.unread);
    mcp_line_clear(&server.line);
    fd_close(&server.client.changed);
    if (mcp_local_end(&local, err) < 0)
        return -1;
    *err = server.failure;
    return err->code ? -1 : 0;
}
