#include "vmm/audit/reset.h"

#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "vmm/audit/head.h"
#include "vmm/audit/live.h"
#include "vmm/audit/tail.h"
#include "vmm/base/calendar.h"
#include "vmm/base/fd.h"
#include "vmm/base/identity.h"
#include "vmm/base/pathname.h"

static int move_into(int folder, const char *path, struct error *err)
{
    if (renameat(AT_FDCWD, path, folder, pathname_last(path)) < 0 && errno != ENOENT)
        return fail_errno(err, "cannot move %s", path);
    return 0;
}

/* The live file is moved last: its lock keeps writers out until the head is removed. */
static int move_files(const struct audit *log, const struct archives *archives, const char *path,
                      struct error *err)
{
    SCOPED_FD int folder = open(path, O_RDONLY | O_DIRECTORY | O_NOFOLLOW | O_CLOEXEC);

    if (folder < 0)
        return fail_errno(err, "cannot open %s", path);
    for (size_t i = 0; i < archives->count; i++) {
        if (move_into(folder, archive_path(archives->log, archives->ends[i], "").text, err) < 0 ||
            move_into(folder, archive_path(archives->log, archives->ends[i], ".gz").text, err) < 0)
            return -1;
    }
    return head_remove(log->head_path, err) < 0 ? -1 : move_into(folder, archives->log, err);
}

static int set_aside(struct audit *log, struct archive_path *folder, json_object *details,
                     struct error *err)
{
    SCOPED_ARCHIVES struct archives archives = {0};
    struct error ignored;
    struct head head;
    uint64_t size;

    if (live_lock(&log->fd, log->path, O_RDWR | O_CREAT, &size, err) < 0 ||
        tail_check_opening(log->fd, size, err) < 0 ||
        archives_list(&archives, log->path, log->fd, err) < 0)
        return -1;
    if (head_read(log->head_path, &head, &ignored) == 0 && head.written.sequence > 0) {
        json_set_int(details, "head_seq", (int64_t)head.written.sequence);
        json_set_text(details, "head_hash", head.written.hash);
    }
    if (snprintf(folder->text, sizeof(folder->text), "%s.before-%.10s-XXXXXX", archives.log,
                 calendar_format(calendar_now()).text) >= PATH_MAX)
        return fail(err, ERROR_AUDIT_ERROR, "its path is too long");
    if (!mkdtemp(folder->text))
        return fail_errno(err, "cannot create a folder beside it");
    json_set_text(details, "moved_to", folder->text);
    return move_files(log, &archives, folder->text, err);
}

int audit_reset(const struct audit_settings *settings, struct archive_path *folder,
                struct error *err)
{
    SCOPED_AUDIT struct audit log = AUDIT_NONE;
    SCOPED_JSON json_object *details = json_new_object();

    json_set(details, "caller", identity_describe());
    if (audit_open(&log, settings, err) < 0)
        return -1;
    if (set_aside(&log, folder, details, err) < 0)
        return fail_within(err, "cannot set the audit log %s aside", log.path);
    fd_close(&log.fd);
    if (audit_add(&log, "reset", NULL, details, err) < 0 || audit_flush(&log, err) < 0)
        return -1;
    return audit_sync(&log, err);
}
