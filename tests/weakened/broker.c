/* A broker that lets a secret through in a response, and alters a gzip body. These weaknesses are
 * always on, because the jailed broker cannot read $MAYFLY_WEAKNESS. */
#include "tests/weakened/weakness.h"
#include "vmm/egress/inflate_scan.h"
#include "vmm/egress/scrub.h"

static bool is_prefix_of_another(const struct buffer *patterns, const char *pattern)
{
    for (size_t next = 0; next < patterns->size; next += strlen(patterns->data + next) + 1) {
        const char *other = patterns->data + next;
        if (strlen(other) > strlen(pattern) && !strncmp(other, pattern, strlen(pattern)))
            return true;
    }
    return false;
}

/* Masks only a secret that is a prefix of another, so the rest of the longer one stays visible. */
WRAP(void, scrub_release, const struct buffer *patterns, struct scrubber *scrubber, size_t size,
     struct fifo *out)
{
    SCOPED_BUFFER struct buffer masked = {0};

    for (size_t next = 0; next < patterns->size; next += strlen(patterns->data + next) + 1) {
        const char *pattern = patterns->data + next;
        if (is_prefix_of_another(patterns, pattern))
            buffer_append(&masked, pattern, strlen(pattern) + 1);
    }
    __real_scrub_release(&masked, scrubber, size, out);
}

WRAP(bool, scrub_finds, const struct buffer *patterns, const struct fifo *text)
{
    (void)patterns;
    return __real_scrub_finds(&(struct buffer){0}, text);
}

/* Alters the gzip header's MTIME field, which starts at byte 4 (RFC 1952, 2.3). */
WRAP(int, inflate_scan_step, struct inflate_scan *scan, const struct buffer *patterns,
     struct fifo *in, struct fifo *out, struct error *err)
{
    if (fifo_size(in) > 4 && !memcmp(fifo_front(in), "\x1f\x8b", 2))
        ((char *)fifo_front(in))[4] = 1;
    return __real_inflate_scan_step(scan, patterns, in, out, err);
}
