/*
 * Checks a gzip or deflate body for secrets without changing it. A copy is inflated and searched,
 * and a compressed byte is released only when all the text that it completes is known to hold no
 * part of a secret. Memory is bounded, however far the body inflates.
 */
#pragma once

#include <stdbool.h>
#include <zlib.h>

#include "vmm/base/buffer.h"
#include "vmm/base/fifo.h"

/* All zeros is inactive. The struct must not move after inflate_scan_begin(). Offsets count from
 * the start of the body. */
struct inflate_scan {
    z_stream stream;
    bool active;
    bool is_large;    /* counts towards the limit on scans that hold much */
    bool in_member;   /* the input so far ends inside a compressed stream */
    bool more_output; /* zlib may have text left for the input that it has taken */

    struct fifo held; /* compressed bytes, from `released` on */
    uint64_t released;
    uint64_t inflated; /* how many compressed bytes zlib has taken */
    uint64_t safe;     /* how many inflate only to clean text */

    struct fifo text; /* the end of the inflated copy, where a secret could still start */
    uint64_t clean;   /* how much text came before that */
    struct fifo checkpoints;
};

/* `coding` is the value of Content-Encoding. With "identity" the scan stays inactive. Refuses a
 * coding that cannot be inflated. */
MUST_CHECK int inflate_scan_begin(struct inflate_scan *scan, const char *coding, struct error *err);
void inflate_scan_free(struct inflate_scan *scan);

/* Does a bounded amount of work: takes from `in`, and appends what is safe to `out`. Returns 1, or
 * 0 if it needs more input. Fails if the body is damaged or holds one of `patterns` (scrub.h). */
MUST_CHECK int inflate_scan_step(struct inflate_scan *scan, const struct buffer *patterns,
                                 struct fifo *in, struct fifo *out, struct error *err);

/* Releases the rest, once the body has ended and a step has returned 0. Fails if it ended early. */
MUST_CHECK int inflate_scan_finish(struct inflate_scan *scan, struct fifo *out, struct error *err);
