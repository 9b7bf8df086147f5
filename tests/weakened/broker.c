/* A broker that lets a secret come back in a response. Its jail gives it no variables to read. */
#include "tests/weakened/weakness.h"
#include "vmm/broker/scrub.h"

WRAP(int, scrub_release, const struct buffer *patterns, struct scrubber *scrubber, size_t size,
     struct fifo *out, struct error *err)
{
    (void)patterns;
    return __real_scrub_release(&(struct buffer){0}, scrubber, size, out, err);
}

WRAP(bool, scrub_finds, const struct buffer *patterns, const struct fifo *text)
{
    (void)patterns;
    return __real_scrub_finds(&(struct buffer){0}, text);
}
