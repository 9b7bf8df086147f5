/* Masks secrets that an upstream sends back. A mask is as long as what it hides. */
#pragma once

#include <stdbool.h>

#include "vmm/base/buffer.h"
#include "vmm/base/fifo.h"

/* Anything shorter would turn up in most responses by chance. */
#define SCRUB_LENGTH_MIN 4

/* Appends a secret to a list of patterns, each ending in a NUL: as it is, and as it would be
 * escaped in a URL and in JSON. */
void scrub_add(struct buffer *patterns, const char *secret);
/* Appends the secret as it appears inside any base64 text, such as Basic authentication. */
void scrub_add_base64(struct buffer *patterns, const char *secret);
/* Appends patterns for a quote of `text` that may be cut short. They match its first `start` bytes,
 * and the rest of that word up to the length of `text`. The rest is never compared, or a guest
 * could guess it byte by byte. */
void scrub_add_start(struct buffer *patterns, const char *text, size_t start);

/* The length of the longest pattern, minus 1: how far a match can extend beyond any of its
 * bytes. */
size_t scrub_margin(const struct buffer *patterns);

/* Whether `text` holds any of the patterns. */
bool scrub_finds(const struct buffer *patterns, const struct fifo *text);

/* How many leading bytes of `text` can be released, because no match can start in them and end in
 * input that is yet to come. The rest is the last word of the text. That word is held back whether
 * or not a secret starts with it. Otherwise a guest could see the difference, and guess a secret
 * byte by byte. */
size_t scrub_settled(const struct buffer *patterns, const struct fifo *text);

/* One stream that is being masked. All zeros is its start. */
struct scrubber {
    struct fifo text; /* callers append to this; it stays unmasked, so that overlaps are found */
    size_t covered;   /* how many of its first bytes belong to a match that began earlier */
};
void scrubber_free(struct scrubber *scrubber);

/* Moves the first `size` bytes of the text to `out`, and masks each that is part of any match.
 * `size` must not exceed scrub_settled(), unless no secret can continue past the text's end. */
void scrub_release(const struct buffer *patterns, struct scrubber *scrubber, size_t size,
                   struct fifo *out);

/* Masks a text that is all there, in place. */
void scrub_whole(const struct buffer *patterns, struct buffer *text);
