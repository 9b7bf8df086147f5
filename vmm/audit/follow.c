#include "vmm/audit/follow.h"

#include <errno.h>
#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include "vmm/audit/archive.h"
#include "vmm/audit/live.h"
#include "vmm/audit/seal.h"
#include "vmm/base/fd.h"
#include "vmm/base/lock.h"

struct following {
    struct audit_follower *follower;
    audit_visitor *visit;
    void *context;
};

/* A line with no end is left until the next append has ended it. */
static int advance(void *context, const struct audit_line *line, struct error *err)
{
    const struct following *following = context;
    struct audit_follower *follower = following->follower;
    struct audit_line numbered = *line;
    struct seal seal;

    if (!line->ended)
        return 0;
    follower->offset += line->size + 1;
    numbered.number = ++follower->lines;
    if (seal_parse(line->text, line->size, &seal))
        follower->last = seal.sequence;
    return following->visit(following->context, &numbered, err);
}

static void rewind_to_start(struct audit_follower *follower)
{
    follower->offset = follower->lines = 0;
}

/* The size is taken under the lock, so that a write that is then rolled back is never read. */
static int read_live(struct following *following, struct error *err)
{
    struct audit_follower *follower = following->follower;
    struct stat info;

    if (lock_take(follower->live, 0) < 0 || fstat(follower->live, &info) < 0)
        return fail_errno(err, "cannot lock the audit log %s", follower->path);
    live_unlock(follower->live);
    follower->size = (uint64_t)info.st_size;
    if (follower->size < follower->offset)
        rewind_to_start(follower);
    SCOPED_FD int copy = fcntl(follower->live, F_DUPFD_CLOEXEC, 0);
    if (copy < 0 || lseek(copy, (off_t)follower->offset, SEEK_SET) < 0)
        return fail_errno(err, "cannot read %s", follower->path);
    return audit_read_part(fd_take(&copy), follower->path, follower->size - follower->offset,
                           advance, following, err);
}

/* A file that was rotated is named for its last record. If none has that name, the log was reset or
 * that file has expired, and so all the others are new. */
static size_t count_read(const struct archives *archives, uint64_t last)
{
    for (size_t i = 0; i < archives->count; i++) {
        if (archives->ends[i] == last)
            return i + 1;
    }
    return 0;
}

/* Opens the file that is live now, and reads those that were rotated before it. */
static int catch_up(struct following *following, struct error *err)
{
    struct audit_follower *follower = following->follower;
    SCOPED_ARCHIVES struct archives archives = {0};

    if (live_lock(&follower->live, follower->path, O_RDONLY, &follower->size, err) < 0 ||
        archives_list(&archives, follower->path, follower->live, err) < 0) {
        const bool is_missing = errno == ENOENT;
        fd_close(&follower->live);
        return is_missing ? 0 : fail_within(err, "the audit log %s", follower->path);
    }
    live_unlock(follower->live);
    for (size_t i = count_read(&archives, follower->last); i < archives.count; i++) {
        struct archive_path name;
        const int fd = archive_open(archives.log, archives.ends[i], &name);

        rewind_to_start(follower);
        if (fd < 0 && errno != ENOENT)
            return fail_errno(err, "cannot open %s", name.text);
        if (fd >= 0 && audit_read_archive(fd, name.text, advance, following, err) < 0)
            return -1;
    }
    rewind_to_start(follower);
    return read_live(following, err);
}

int audit_follow(struct audit_follower *follower, audit_visitor *visit, void *context,
                 struct error *err)
{
    struct following following = {follower, visit, context};
    uint64_t size;

    if (follower->live >= 0 && live_is_current(follower->live, follower->path, &size))
        return size == follower->size ? 0 : read_live(&following, err);
    if (follower->live >= 0 && read_live(&following, err) < 0)
        return -1;
    fd_close(&follower->live);
    errno = 0;
    return catch_up(&following, err);
}

void audit_follower_close(struct audit_follower *follower)
{
    fd_close(&follower->live);
}
