#include "vmm/protocol/link.h"

#include <errno.h>
#include <poll.h>
#include <string.h>
#include <sys/socket.h>
#include <unistd.h>

#include "vmm/base/fd.h"

#define HEADER_SIZE sizeof(struct frame_header)
#define READ_SIZE (16 * KIB)
#define SEND_BATCH (64 * KIB)

/* These allow for rates far below those of an emulated guest on a busy host. */
#define TIME_PER_ENTRY (100 * MILLISECOND)
#define TIME_PER_BYTE (SECOND / (256 << 10))
#define TIMEOUT_MAX (120 * SECOND)

void link_close(struct link *link)
{
    fd_close(&link->fd);
    fifo_free(&link->in);
    fifo_free(&link->out);
}

char *link_reserve(struct link *link, size_t size)
{
    return fifo_reserve(&link->out, HEADER_SIZE + size) + HEADER_SIZE;
}

void link_commit(struct link *link, uint32_t type, uint32_t id, size_t size)
{
    struct frame_header header = {.size = (uint32_t)size, .type = type, .id = id};

    memcpy(link->out.data + link->out.end, &header, HEADER_SIZE);
    fifo_commit(&link->out, HEADER_SIZE + size);
}

void link_put(struct link *link, uint32_t type, uint32_t id, const void *data, size_t size)
{
    char *room = link_reserve(link, size);

    if (size > 0)
        memcpy(room, data, size);
    link_commit(link, type, id, size);
}

void link_put_json(struct link *link, uint32_t type, uint32_t id, json_object *value)
{
    size_t size;
    const char *text = json_format(value, false, &size);

    link_put(link, type, id, text, size);
}

int link_put_request(struct link *link, uint32_t type, uint32_t id, json_object *request,
                     struct error *err)
{
    size_t size;
    const char *text = json_format(request, false, &size);

    if (size > FRAME_REQUEST_MAX)
        return fail(err, ERROR_TOO_LARGE, "the request is over the limit of %u bytes",
                    FRAME_REQUEST_MAX);
    link_put(link, type, id, text, size);
    return 0;
}

void link_put_failure(struct link *link, uint32_t id, const struct error *failure)
{
    SCOPED_JSON json_object *value = json_new_object();

    json_set_text(value, "code", error_code_name(failure->code));
    json_set_text(value, "message", failure->message);
    link_put_json(link, FRAME_FAILED, id, value);
}

static int fail_lost(struct error *err)
{
    return fail(err, ERROR_GUEST_LOST, "the connection to the guest ended");
}

int link_write(struct link *link, struct error *err)
{
    if (fifo_size(&link->out) == 0)
        return 0;
    ssize_t count =
        send(link->fd, fifo_front(&link->out), fifo_size(&link->out), MSG_DONTWAIT | MSG_NOSIGNAL);
    if (count < 0)
        return errno == EAGAIN || errno == EINTR ? 0 : fail_lost(err);
    fifo_drop(&link->out, (size_t)count);
    return 0;
}

static bool peek_header(const struct link *link, struct frame_header *header)
{
    if (fifo_size(&link->in) < HEADER_SIZE)
        return false;
    memcpy(header, fifo_front(&link->in), HEADER_SIZE);
    return true;
}

int link_read(struct link *link, struct error *err)
{
    struct frame_header header;
    size_t wanted = READ_SIZE;

    /* Read a large frame only up to the next header, so that the FIFO has almost nothing to
     * move. */
    if (peek_header(link, &header) && header.size > READ_SIZE && header.size <= link->frame_max &&
        fifo_size(&link->in) < HEADER_SIZE + header.size)
        wanted = 2 * HEADER_SIZE + header.size - fifo_size(&link->in);
    char *room = fifo_reserve(&link->in, wanted);
    ssize_t count = recv(link->fd, room, wanted, MSG_DONTWAIT);
    if (count < 0 && (errno == EAGAIN || errno == EINTR))
        return 0;
    if (count <= 0)
        return fail_lost(err);
    fifo_commit(&link->in, (size_t)count);
    return 0;
}

int link_next(struct link *link, struct frame *frame, struct error *err)
{
    struct frame_header header;

    if (!peek_header(link, &header))
        return 0;
    if (header.size > link->frame_max)
        return fail_protocol(err, "a frame is too large");
    if (fifo_size(&link->in) < HEADER_SIZE + header.size)
        return 0;
    *frame =
        (struct frame){header.type, header.id, fifo_front(&link->in) + HEADER_SIZE, header.size};
    fifo_drop(&link->in, HEADER_SIZE + header.size);
    return 1;
}

static int await(struct link *link, short events, struct error *err)
{
    struct pollfd waited[] = {{link->fd, events, 0}, {link->cancel, POLLIN, 0}};
    bool limited = link->timeout_left != NO_DEADLINE;
    int64_t deadline = limited ? clock_now() + link->timeout_left : NO_DEADLINE;

    if (link->timeout_left <= 0)
        return fail_unresponsive(err);
    if (link->deadline != NO_DEADLINE && clock_now() >= link->deadline)
        return fail(err, ERROR_GUEST_UNRESPONSIVE, "the guest is taking too long");
    long ready = TEMP_FAILURE_RETRY(poll(waited, ARRAY_LEN(waited), clock_poll_timeout(deadline)));
    if (ready < 0)
        return fail_errno(err, "cannot wait for the guest");
    if (limited)
        link->timeout_left = deadline - clock_now();
    if (waited[1].revents)
        return fail_interrupted(err);
    return ready > 0 ? 0 : fail_unresponsive(err);
}

int link_flush(struct link *link, struct error *err)
{
    while (fifo_size(&link->out) > 0) {
        if (await(link, POLLOUT, err) < 0 || link_write(link, err) < 0)
            return -1;
    }
    return 0;
}

int link_send(struct link *link, uint32_t type, const void *data, size_t size, struct error *err)
{
    link_put(link, type, 0, data, size);
    return fifo_size(&link->out) < SEND_BATCH ? 0 : link_flush(link, err);
}

int link_receive(struct link *link, struct frame *frame, struct error *err)
{
    int found;

    if (link_flush(link, err) < 0)
        return -1;
    while ((found = link_next(link, frame, err)) == 0) {
        if (await(link, POLLIN, err) < 0 || link_read(link, err) < 0)
            return -1;
    }
    return found < 0 ? -1 : 0;
}

void link_unread(struct link *link, const struct frame *frame)
{
    link->in.start -= HEADER_SIZE + frame->size;
}

void link_extend_timeout(struct link *link, size_t entries, size_t bytes)
{
    int64_t extension = (int64_t)entries * TIME_PER_ENTRY + (int64_t)bytes * TIME_PER_BYTE;

    if (link->timeout_left < TIMEOUT_MAX)
        link->timeout_left = MIN(link->timeout_left + extension, TIMEOUT_MAX);
}

int frame_copy(const struct frame *frame, void *value, size_t size, struct error *err)
{
    if (frame->size != size)
        return fail_protocol(err, "a frame has the wrong size");
    memcpy(value, frame->data, size);
    return 0;
}

json_object *frame_json(const struct frame *frame, struct error *err)
{
    json_object *value = json_parse_object(frame->data, frame->size, err);

    if (!value)
        (void)fail_protocol(err, "a frame is not a JSON object");
    return value;
}

/* The peer may use only these codes, so that it cannot fake a failure of the host. */
static enum error_code known_code(const char *claimed)
{
    static const enum error_code codes[] = {
        ERROR_COMMAND_NOT_FOUND, ERROR_NOT_EXECUTABLE, ERROR_BAD_WORKDIR,
        ERROR_BAD_USER,          ERROR_OUTPUT_MISSING, ERROR_DISK_FULL,
        ERROR_TOO_LARGE,         ERROR_NOT_FOUND,      ERROR_EXISTS,
        ERROR_BAD_PATH,
    };

    return error_code_among(claimed, codes, ARRAY_LEN(codes), ERROR_GUEST_ERROR);
}

void frame_reject(const struct frame *frame, struct error *err)
{
    SCOPED_JSON json_object *failure = frame->type == FRAME_FAILED ? frame_json(frame, err) : NULL;
    const char *message = json_get_text(failure, "message");

    if (message)
        error_set(err, known_code(json_get_text(failure, "code")), "%s", message);
    else
        (void)fail_protocol(err, "a frame is out of place");
}
