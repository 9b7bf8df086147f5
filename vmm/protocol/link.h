/*
 * Frames over a stream socket, for both the host and the agent.
 *
 * Errors have the code ERROR_GUEST_LOST when the connection ends, ERROR_GUEST_UNRESPONSIVE when
 * time runs out, ERROR_GUEST_PROTOCOL for a bad frame, and ERROR_INTERRUPTED for `cancel`.
 */
#pragma once

#include "vmm/base/clock.h"
#include "vmm/base/fifo.h"
#include "vmm/base/json.h"
#include "vmm/protocol/protocol.h"

struct link {
    int fd;
    size_t frame_max; /* the largest payload accepted */
    struct fifo in;
    struct fifo out;

    /* For the calls that wait. */
    int64_t timeout_left; /* the waiting time that is left, or NO_DEADLINE */
    int64_t deadline;     /* absolute; link_extend_timeout() does not move it */
    int cancel;           /* borrowed; ends a wait by becoming readable. May be -1. */
};
#define LINK_OVER(socket, largest)                                                                 \
    ((struct link){.fd = (socket),                                                                 \
                   .frame_max = (largest),                                                         \
                   .timeout_left = NO_DEADLINE,                                                    \
                   .deadline = NO_DEADLINE,                                                        \
                   .cancel = -1})

/* `data` is unaligned, and lasts until the link next reads. */
struct frame {
    uint32_t type;
    uint32_t id;
    const char *data;
    size_t size;
};

void link_close(struct link *link);
#define SCOPED_LINK SCOPED(link_close)

/* These queue a frame. The caller keeps it within the peer's limit. */
void link_put(struct link *link, uint32_t type, uint32_t id, const void *data, size_t size);
void link_put_json(struct link *link, uint32_t type, uint32_t id, json_object *value);
void link_put_failure(struct link *link, uint32_t id, const struct error *failure);
/* For JSON whose size a user chooses: more than FRAME_REQUEST_MAX is ERROR_TOO_LARGE. */
MUST_CHECK int link_put_request(struct link *link, uint32_t type, uint32_t id, json_object *request,
                                struct error *err);
/* Queues a frame in two steps, for a payload of up to `size` bytes that is made in place. */
MUST_CHECK char *link_reserve(struct link *link, size_t size);
void link_commit(struct link *link, uint32_t type, uint32_t id, size_t size);

/* These never wait. link_next() returns 1 with a frame that has been read, or 0. */
MUST_CHECK int link_write(struct link *link, struct error *err);
MUST_CHECK int link_read(struct link *link, struct error *err);
MUST_CHECK int link_next(struct link *link, struct frame *frame, struct error *err);

/* These wait. link_send() queues a frame, and flushes once enough has gathered. */
MUST_CHECK int link_flush(struct link *link, struct error *err);
MUST_CHECK int link_send(struct link *link, uint32_t type, const void *data, size_t size,
                         struct error *err);
MUST_CHECK int link_receive(struct link *link, struct frame *frame, struct error *err);
/* Puts back the frame that was last received. */
void link_unread(struct link *link, const struct frame *frame);
/* Extends the timeout for each entry and byte moved, so that a slow peer can prolong a transfer
 * only in proportion to its size. */
void link_extend_timeout(struct link *link, size_t entries, size_t bytes);

/* Copies out a payload that must be exactly `size` bytes. */
MUST_CHECK int frame_copy(const struct frame *frame, void *value, size_t size, struct error *err);
MUST_CHECK json_object *frame_json(const struct frame *frame, struct error *err);
/* Sets `err` from a FAILED frame, with the peer's message. Any other frame is a protocol error. */
void frame_reject(const struct frame *frame, struct error *err);

#define fail_frame(frame, err)                                                                     \
    __extension__({                                                                                \
        frame_reject(frame, err);                                                                  \
        -1;                                                                                        \
    })
#define fail_protocol(err, what)                                                                   \
    fail(err, ERROR_GUEST_PROTOCOL, "the guest broke the protocol: " what)
#define fail_interrupted(err) fail(err, ERROR_INTERRUPTED, "the run was interrupted")
#define fail_unresponsive(err) fail(err, ERROR_GUEST_UNRESPONSIVE, "the guest stopped answering")
