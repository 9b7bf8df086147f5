/* Keeps secrets out of a response's body: plain, compressed, or a stream of gRPC's messages. */
#pragma once

#include "vmm/egress/inflate_scan.h"
#include "vmm/egress/proxy/http.h"
#include "vmm/egress/scrub.h"

/* All zeros is a plain body. The struct must not move after body_mask_begin(). */
struct body_mask {
    struct scrubber scrubber;
    struct inflate_scan compressed; /* of the body, or of its current message */
    bool has_messages;
    const char *message_coding;
    uint64_t left;      /* of the current message */
    struct fifo packed; /* the part of a compressed message that the scan has yet to take */
    bool done;
};

/* Borrows from the response's head. Refuses an encoding that could hide a secret. */
MUST_CHECK int body_mask_begin(struct body_mask *mask, const struct http_message *request,
                               const struct http_message *response, struct error *err);
void body_mask_free(struct body_mask *mask);

/* Takes from the response's body, and appends what is safe to `out`. Sets `done` after the last of
 * it. Returns 1, or 0 if it needs more input. */
MUST_CHECK int body_mask_step(struct body_mask *mask, const struct buffer *patterns,
                              struct http_message *response, struct fifo *out, struct error *err);
