/* A monitor that reports success for a write that failed with EFBIG. This weakness is always on,
 * because the jailed monitor cannot read $MAYFLY_WEAKNESS. */
#include <errno.h>
#include <sys/uio.h>

#include "tests/weakened/weakness.h"

WRAP(ssize_t, pwritev2, int fd, const struct iovec *parts, int count, off_t offset, int flags)
{
    const ssize_t written = __real_pwritev2(fd, parts, count, offset, flags);

    return written < 0 && errno == EFBIG ? (ssize_t)parts[0].iov_len : written;
}
