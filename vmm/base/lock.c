#include "vmm/base/lock.h"

#include <errno.h>
#include <fcntl.h>
#include <unistd.h>

#include "vmm/base/clock.h"

#define TIMEOUT (30 * SECOND)
#define PAUSE_MAX_MICROSECONDS 4000

static struct flock range(short type, uint64_t byte)
{
    return (struct flock){.l_type = type, .l_whence = SEEK_SET, .l_start = (off_t)byte, .l_len = 1};
}

int lock_try(int fd, uint64_t byte)
{
    struct flock exclusive = range(F_WRLCK, byte);
    struct flock shared = range(F_RDLCK, byte);
    int status = fcntl(fd, F_OFD_SETLK, &exclusive);

    return status < 0 && errno == EBADF ? fcntl(fd, F_OFD_SETLK, &shared) : status;
}

int lock_take(int fd, uint64_t byte)
{
    int64_t deadline = 0;

    for (useconds_t pause = 50; lock_try(fd, byte) < 0;
         pause = MIN(2 * pause, PAUSE_MAX_MICROSECONDS)) {
        if (errno != EAGAIN && errno != EACCES)
            return -1;
        if (deadline == 0)
            deadline = clock_now() + TIMEOUT;
        if (clock_now() > deadline) {
            errno = ETIMEDOUT;
            return -1;
        }
        usleep(pause);
    }
    return 0;
}

void lock_release(int fd, uint64_t byte)
{
    struct flock none = range(F_UNLCK, byte);
    int saved = errno;

    fcntl(fd, F_OFD_SETLK, &none);
    errno = saved;
}

bool lock_is_held(int fd, uint64_t byte)
{
    struct flock probe = range(F_WRLCK, byte);

    return fcntl(fd, F_OFD_GETLK, &probe) == 0 && probe.l_type != F_UNLCK;
}
