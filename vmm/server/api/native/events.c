#include "vmm/server/api/native/events.h"

#include <errno.h>
#include <poll.h>
#include <string.h>
#include <unistd.h>

#include "vmm/protocol/guest_text.h"
#include "vmm/server/capacity.h"

#define CHUNK (32 * KIB)
/* Proxies close a connection that is silent for long. */
#define KEEPALIVE_INTERVAL (15 * SECOND)

#define RESULT_HEAD "{\"event\":\"result\",\"result\":"

struct relay {
    struct exchange *x;
    bool as_events;
};

struct source {
    const char *name;
    char bytes[CHUNK];
    size_t size; /* bytes of an incomplete character, kept between reads */
};

/* `members` is JSON text, without its braces. */
static int send_event(const struct relay *relay, const char *event, const char *members,
                      size_t size, struct error *err)
{
    SCOPED_BUFFER struct buffer line = {0};

    if (relay->as_events)
        buffer_printf(&line, "event: %s\ndata: ", event);
    buffer_printf(&line, "{\"event\":\"%s\"%s", event, size ? "," : "");
    buffer_append(&line, members, size);
    buffer_printf(&line, relay->as_events ? "}\n\n" : "}\n");
    return exchange_write(relay->x, line.data, line.size, err);
}

/* Takes `object`. */
static int send_object(const struct relay *relay, const char *event, json_object *object,
                       struct error *err)
{
    SCOPED_JSON json_object *taken = object;
    size_t size;
    const char *text = json_format(taken, false, &size);

    return send_event(relay, event, text + 1, size - 2, err);
}

/* Sends what the source holds. Unless it `has_ended`, an incomplete character waits for its rest.
 */
static int send_held(const struct relay *relay, struct source *source, bool has_ended,
                     struct error *err)
{
    const size_t whole = has_ended ? source->size : text_whole_size(source->bytes, source->size);

    if (whole == 0)
        return 0;
    json_object *piece = json_new_object();
    json_set_bytes(piece, "data", source->bytes, whole);
    source->size -= whole;
    memmove(source->bytes, source->bytes + whole, source->size);
    return send_object(relay, source->name, piece, err);
}

static int pass_output(const struct relay *relay, struct source *source, struct pollfd *wait,
                       struct error *err)
{
    const ssize_t got = TEMP_FAILURE_RETRY(
        read(wait->fd, source->bytes + source->size, sizeof(source->bytes) - source->size));

    if (got < 0)
        return fail_errno(err, "cannot read the command's %s", source->name);
    source->size += (size_t)got;
    wait->fd = got > 0 ? wait->fd : -1;
    return send_held(relay, source, got == 0, err);
}

static int pass_outputs(const struct relay *relay, const int outputs[2], struct error *err)
{
    struct source sources[] = {{.name = "stdout"}, {.name = "stderr"}};
    struct pollfd waits[] = {
        {outputs[0], POLLIN, 0}, {outputs[1], POLLIN, 0}, {exchange_gone(relay->x), POLLIN, 0}};

    while (waits[0].fd >= 0 || waits[1].fd >= 0) {
        const long ready =
            TEMP_FAILURE_RETRY(poll(waits, ARRAY_LEN(waits), KEEPALIVE_INTERVAL / MILLISECOND));
        if (ready < 0 || waits[2].revents)
            return fail(err, ERROR_CLIENT_GONE, "the client has gone");
        if (ready == 0 && send_event(relay, "keepalive", "", 0, err) < 0)
            return -1;
        for (size_t i = 0; i < ARRAY_LEN(sources); i++) {
            if (waits[i].revents && pass_output(relay, &sources[i], &waits[i], err) < 0)
                return -1;
        }
    }
    return 0;
}

int events_write_result(const struct http_call *call, struct run *run, size_t size,
                        struct error *err)
{
    struct account *account = account_of(call->tenant);
    SCOPED_BUFFER struct buffer part = {0};
    int status = 0;

    capacity_count_unread(call->tenant, (int64_t)size);
    for (size_t done = 0; status == 0 && done < size; done += part.size) {
        part.size = 0;
        if ((status = run_read_result(run, done, &part, err)) < 0)
            break;
        share_charge(account, RESOURCE_REQUEST_MEMORY, (int64_t)part.size);
        status = exchange_write(call->x, part.data, MIN(part.size, size - done), err);
        share_charge(account, RESOURCE_REQUEST_MEMORY, -(int64_t)part.size);
    }
    capacity_count_unread(call->tenant, -(int64_t)size);
    return status;
}

static struct relay begin_stream(struct exchange *x)
{
    const char *accepted = exchange_header(x, "Accept");
    const struct relay relay = {x, accepted && strcasestr(accepted, "text/event-stream")};

    exchange_set_header(x, "X-Accel-Buffering", "no");
    exchange_stream(x, 200, relay.as_events ? "text/event-stream" : "application/x-ndjson",
                    EXCHANGE_SIZE_UNKNOWN);
    return relay;
}

/* The outputs end only after the run has finished. */
int events_send_run(const struct http_call *call, struct run *run, const int outputs[2],
                    struct error *err)
{
    struct exchange *x = call->x;
    const struct run_record record = run_read(run);
    const struct relay relay = begin_stream(x);

    if (send_object(&relay, "accepted", run_describe(&record, x), err) < 0 ||
        pass_outputs(&relay, outputs, err) < 0)
        return -1;
    const char *head = relay.as_events ? "event: result\ndata: " RESULT_HEAD : RESULT_HEAD;
    if (exchange_write(x, head, strlen(head), err) < 0 ||
        events_write_result(call, run, run_read(run).size - 1, err) < 0)
        return -1;
    return exchange_write(x, "}\n\n", relay.as_events ? 3 : 2, err);
}

static int pass_frame(const struct relay *relay, struct source *source, const struct frame *frame,
                      struct error *err)
{
    for (size_t done = 0, part; done < frame->size; done += part) {
        part = MIN(frame->size - done, sizeof(source->bytes) - source->size);
        memcpy(source->bytes + source->size, (const char *)frame->data + done, part);
        source->size += part;
        if (send_held(relay, source, false, err) < 0)
            return -1;
    }
    return 0;
}

/* An admin may be following another key's sandbox, which outlasts the admin's own key. */
int events_send_log(const struct http_call *call, struct attachment *logs, struct error *err)
{
    struct source sources[] = {{.name = "stdout"}, {.name = "stderr"}};
    const struct relay relay = begin_stream(call->x);
    struct frame frame;
    int event;

    while ((event = attachment_next(logs, &frame, clock_now() + KEEPALIVE_INTERVAL, err)) !=
           ATTACHMENT_ENDED) {
        SCOPED_TENANT struct tenant *reader = tenants_find(call->tenant->id);

        if (!reader)
            return fail(err, ERROR_UNAUTHORIZED, "the API key is revoked or has expired");
        if (event < 0 ||
            (event == ATTACHMENT_IDLE
                 ? send_event(&relay, "keepalive", "", 0, err)
                 : pass_frame(&relay, &sources[event != ATTACHMENT_STDOUT], &frame, err)) < 0)
            return -1;
    }
    if (send_held(&relay, &sources[0], true, err) < 0 ||
        send_held(&relay, &sources[1], true, err) < 0)
        return -1;
    return send_event(&relay, "end", "", 0, err);
}
