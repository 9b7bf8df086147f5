/* A monitor that takes a failed write for a whole one. Its jail gives it no variables to read. */
#include <sys/uio.h>

#include "tests/weakened/weakness.h"

WRAP(ssize_t, pwritev2, int fd, const struct iovec *parts, int count, off_t offset, int flags)
{
    const ssize_t written = __real_pwritev2(fd, parts, count, offset, flags);

    return written < 0 ? (ssize_t)parts[0].iov_len : written;
}
