#include "vmm/base/room.h"

#include <errno.h>
#include <string.h>
#include <sys/vfs.h>

#include "vmm/base/fd.h"

#define KEPT_FRACTION 16
#define KEPT_MAX (256 * MIB)
#define HEADROOM_FRACTION 4
#define HEADROOM_MAX GIB

int room_measure(int fd, int64_t *spare)
{
    struct statfs info;

    if (fstatfs(fd, &info) < 0)
        return -1;
    const uint64_t unit = (uint64_t)info.f_frsize;
    const uint64_t kept = MIN(info.f_blocks * unit / KEPT_FRACTION, KEPT_MAX);

    /* A file system with no limit, such as a memfd's, reports no blocks. */
    *spare =
        info.f_blocks ? (int64_t)MIN(info.f_bavail * unit, INT64_MAX) - (int64_t)kept : INT64_MAX;
    return 0;
}

int room_check(int fd, uint64_t held, uint64_t size)
{
    const uint64_t headroom = MIN((held + size) / HEADROOM_FRACTION, HEADROOM_MAX);
    int64_t spare;

    if (room_measure(fd, &spare) < 0)
        return -1;
    if (spare >= 0 && (uint64_t)spare >= size + headroom)
        return 0;
    errno = ENOSPC;
    return -1;
}

int room_write_at(int fd, const void *data, size_t size, uint64_t offset, uint64_t held)
{
    for (size_t done = 0; done < size; done += ROOM_STEP) {
        const size_t step = MIN(size - done, ROOM_STEP);

        if (room_check(fd, held + done, step) < 0 ||
            fd_write_at(fd, (const char *)data + done, step, offset + done) < 0)
            return -1;
    }
    return 0;
}

bool room_ran_out(int error_number)
{
    return error_number == ENOSPC || error_number == EDQUOT || error_number == EFBIG;
}

void room_set_error(struct error *err, const char *action)
{
    if (room_ran_out(errno))
        error_set(err, ERROR_DISK_FULL, "%s: %s (%s)", action, strerror(errno),
                  errno == EFBIG ? "raise the host's limit on file size, or ask for less"
                                 : "free some space for the host's state folder, or move it");
    else
        error_set_errno(err, "%s", action);
}
