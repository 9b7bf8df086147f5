#include "vmm/audit/probe.h"

#include <errno.h>
#include <fcntl.h>
#include <libgen.h>
#include <sys/resource.h>
#include <sys/statvfs.h>
#include <unistd.h>

#include "vmm/audit/head.h"
#include "vmm/audit/live.h"
#include "vmm/audit/tail.h"
#include "vmm/base/fd.h"
#include "vmm/base/pathname.h"
#include "vmm/base/room.h"

/* A log is full unless it has this much room, which holds the records of a few runs. */
#define ROOM_WANTED (64 * KIB)

static int fail_full(struct error *err)
{
    return fail(err, ERROR_DISK_FULL, "there is no space for it to grow");
}

static int check_file_system(const char *path, struct error *err)
{
    struct statvfs space;

    if (access(path, W_OK) < 0 || statvfs(path, &space) < 0)
        return fail_errno(err, "cannot write to %s", path);
    const uint64_t blocks = geteuid() == 0 ? space.f_bfree : space.f_bavail;
    /* A file system with no fixed size reports no blocks at all. */
    return space.f_blocks > 0 && blocks * space.f_frsize < ROOM_WANTED ? fail_full(err) : 0;
}

/* Only an allocation meets a user's disk quota. This one leaves the file's size as it is. */
static int check_growth(int fd, uint64_t size, struct error *err)
{
    struct rlimit limit;

    if ((getrlimit(RLIMIT_FSIZE, &limit) == 0 && limit.rlim_cur < size + ROOM_WANTED) ||
        (fallocate(fd, FALLOC_FL_KEEP_SIZE, (off_t)size, ROOM_WANTED) < 0 && room_ran_out(errno)))
        return fail_full(err);
    return 0;
}

static int check_file(const char *path, struct seal_key *key, struct error *err)
{
    SCOPED_FD int fd = -1;
    struct seal last;
    uint64_t size;

    if (live_lock(&fd, path, O_RDWR | O_APPEND, &size, err) < 0)
        return -1;
    int status = tail_find(fd, size, UINT64_MAX, &last, err);
    if (status == 0 && last.sequence == 0 && size > 0)
        status = tail_check_opening(fd, size, err);
    live_unlock(fd);
    if (status < 0 || (last.sequence > 0 && seal_check_usable(&last, key, err) < 0) ||
        check_file_system(path, err) < 0)
        return -1;
    return check_growth(fd, size, err);
}

static int check_head(const char *log, struct error *err)
{
    char path[PATH_MAX];
    struct head head;

    if (head_locate(log, path, err) < 0 || head_read(path, &head, err) < 0)
        return -1;
    if (access(path, W_OK) < 0 &&
        (errno != ENOENT || (access(dirname(path), W_OK) < 0 && errno != ENOENT)))
        return fail_errno(err, "cannot write its head in %s", path);
    return 0;
}

static int check(const char *path, const char *key_file, struct error *err)
{
    SCOPED_SEAL_KEY struct seal_key key = {0};
    char resolved[PATH_MAX];

    if (!pathname_resolve(path, resolved))
        return fail_errno(err, "cannot tell where it leads");
    if (seal_key_read(&key, key_file, err) < 0 || check_head(resolved, err) < 0)
        return -1;
    if (access(resolved, F_OK) < 0 && errno == ENOENT)
        return check_file_system(dirname(resolved), err);
    return check_file(path, &key, err);
}

int audit_probe(const struct audit_settings *settings, struct error *err)
{
    char path[PATH_MAX];

    if (audit_locate(settings, path, err) < 0)
        return -1;
    if (check(path, settings->key_file, err) == 0)
        return 0;
    err->code = err->code == ERROR_DISK_FULL ? ERROR_DISK_FULL : ERROR_AUDIT_ERROR;
    return fail_within(err, "cannot write the audit log %s", path);
}
