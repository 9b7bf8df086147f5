#include "vmm/audit/audit.h"

#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <stdio.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "vmm/audit/archive.h"
#include "vmm/audit/bounds.h"
#include "vmm/audit/head.h"
#include "vmm/audit/live.h"
#include "vmm/audit/payer.h"
#include "vmm/audit/retention.h"
#include "vmm/audit/tail.h"
#include "vmm/base/calendar.h"
#include "vmm/base/fd.h"
#include "vmm/base/lock.h"
#include "vmm/base/pathname.h"
#include "vmm/base/paths.h"
#include "vmm/base/reserve.h"
#include "vmm/base/unicode.h"
#include "vmm/base/units.h"

#define WRITING (O_RDWR | O_CREAT | O_APPEND)
/* With a retention period, no file spans more than this, so that a quiet log expires too. */
#define ROTATE_AGE (86400 * SECOND)

/* The end of the live file, known while its lock is held. */
struct position {
    uint64_t size;
    struct seal last; /* what the next record follows */
    struct head head;
};

/* Turns `err` into an audit error. Call it straight after the failure, since it reads errno to
 * detect a full disk. */
static int fail_write(const struct audit *log, struct error *err)
{
    const bool is_full = err->code == ERROR_DISK_FULL ||
                         (err->code == ERROR_HOST_ERROR && (errno == ENOSPC || errno == EDQUOT));

    err->code = is_full ? ERROR_DISK_FULL : ERROR_AUDIT_ERROR;
    return fail_within(err, "cannot write the audit log %s%s", log->path,
                       is_full ? " until space is freed" : "");
}

int audit_parse_retention(const char *text, int64_t *retention, struct error *err)
{
    if (units_parse_duration(text, retention, err) < 0)
        return -1;
    if (*retention > 0 && strpbrk(text, "shdSHD"))
        return 0;
    return fail(
        err, ERROR_BAD_USAGE,
        "the retention '%s' needs a unit, as in 90d (\"m\" alone is refused: it is minutes, "
        "not months)",
        text);
}

int audit_locate(const struct audit_settings *settings, char path[PATH_MAX], struct error *err)
{
    char state[PATH_MAX] = "";

    if (!settings->path && paths_state(state, err) < 0)
        return -1;
    if (snprintf(path, PATH_MAX, "%s%s", state, settings->path ? settings->path : "/audit.jsonl") >=
        PATH_MAX)
        return fail(err, ERROR_AUDIT_ERROR, "the path of the audit log is too long");
    return 0;
}

int audit_open(struct audit *log, const struct audit_settings *settings, struct error *err)
{
    char resolved[PATH_MAX];

    log->settings = *settings;
    if (log->settings.rotate_size == 0)
        log->settings.rotate_size = AUDIT_ROTATE_SIZE_DEFAULT;
    if (audit_locate(settings, log->path, err) < 0 ||
        seal_key_read(&log->key, settings->key_file, err) < 0)
        return -1;
    log->fd = live_open(log->path, WRITING, err);
    if (log->fd < 0 && !settings->path) {
        SCOPED_FD int made = paths_open_state(".", err);
        if (made < 0)
            return fail_write(log, err);
        log->fd = live_open(log->path, WRITING, err);
    }
    if (log->fd < 0)
        return fail_write(log, err);
    if (!pathname_resolve(log->path, resolved))
        return fail_errno(err, "cannot tell where the audit log %s leads", log->path);
    return head_locate(resolved, log->head_path, err);
}

static void queue_members(struct buffer *queue, json_object *object)
{
    size_t size = 0;
    const char *text = json_format(object, false, &size);

    if (size <= strlen("{}"))
        return;
    buffer_append(queue, ",", 1);
    unicode_append_valid(queue, text + 1, size - 2);
}

static void queue_retention(struct audit *log)
{
    if (log->settings.retention == 0)
        return;
    buffer_printf(&log->queue, RETENTION_MEMBER "%s\"",
                  units_format_duration(log->settings.retention).text);
}

int audit_add(struct audit *log, const char *event, json_object *context, json_object *details,
              struct error *err)
{
    SCOPED_JSON json_object *members = bounds_apply(event, context, details);
    size_t before = log->queue.size;

    buffer_printf(&log->queue, "\"event\":\"%s\"", event);
    queue_retention(log);
    queue_members(&log->queue, members);
    buffer_append(&log->queue, "\n", 1);
    audit_payer_charge(log->queue.size - before + SEAL_SIZE_MAX);
    if (log->queue.size - before < AUDIT_LINE_MAX - KIB)
        return 0;
    error_set(err, ERROR_AUDIT_ERROR, "an event is too large");
    log->queue.size = before;
    return fail_write(log, err);
}

/* Truncates the file back to `size`, and returns -1. If that fails too, the next append finds a
 * torn line or whole records, and continues from there. */
static int roll_back(int fd, uint64_t size)
{
    const int cause = errno;

    (void)!ftruncate(fd, (off_t)size);
    errno = cause;
    return -1;
}

/* Seals and writes `events`, which are in the format of log->queue. A failed write is rolled
 * back. */
static int write_events(struct audit *log, int fd, const char *events, size_t size,
                        struct position *end, struct error *err)
{
    SCOPED_BUFFER struct buffer lines = {0};
    struct seal last = end->last;

    for (size_t at = 0, length; at < size; at += length + 1) {
        length = strcspn(events + at, "\n");
        seal_line(&lines, events + at, length, &log->key, &last);
    }
    if (reserve_write_all(fd, lines.data, lines.size, RESERVE_FOR_RECORDS) < 0) {
        error_set_errno(err, "cannot append");
        return roll_back(fd, end->size);
    }
    log->began_file |= end->size == 0;
    end->size += lines.size;
    end->last = last;
    return 0;
}

static int advance_head(const struct audit *log, struct position *end, struct error *err)
{
    end->head.written = head_mark_of(&end->last);
    return head_write(log->head_path, &end->head, err);
}

/* Appends events to the live file, and then advances the head to them. Does both or neither. */
static int append(struct audit *log, const char *events, size_t size, struct position *end,
                  struct error *err)
{
    const uint64_t before = end->size;

    if (write_events(log, log->fd, events, size, end, err) < 0)
        return -1;
    return advance_head(log, end, err) < 0 ? roll_back(log->fd, before) : 0;
}

/* Whether the chain contains the record that `mark` names. The chain extends past the mark if a
 * writer was killed before it advanced the head, or uses another state folder. A mark in a rotated
 * file is accepted here, and left for `mayfly audit verify` to check. */
static int chain_contains(const struct audit *log, const struct position *end,
                          const struct head_mark *mark, struct error *err)
{
    struct seal found = end->last;

    if (mark->sequence == 0 || found.sequence < mark->sequence)
        return mark->sequence == 0;
    if (found.sequence > mark->sequence &&
        tail_find(log->fd, end->size, mark->sequence, &found, err) < 0)
        return -1;
    return found.sequence == 0 || !strcmp(found.hash, mark->hash);
}

/* Adds a "cut" or "unsynced" event to `events` if the log lacks the record that its head names. */
static int add_loss_event(const struct audit *log, struct position *end, struct buffer *events,
                          struct error *err)
{
    struct head_mark mark = end->head.written;
    const uint64_t found = end->last.sequence;
    int holds = chain_contains(log, end, &mark, err);

    if (holds != 0)
        return holds < 0 ? -1 : 0;
    const struct head_mark required = head_required(&end->head);
    holds = chain_contains(log, end, &required, err);
    if (holds < 0)
        return -1;
    /* After a cut, continue the chain from the head. The gap then stays visible, and no sequence
     * number is reused. */
    if (!holds && found < mark.sequence) {
        end->last.sequence = mark.sequence;
        memcpy(end->last.hash, mark.hash, sizeof(mark.hash));
    }
    buffer_printf(events,
                  "\"event\":\"%s\",\"found_seq\":%" PRIu64 ",\"head_seq\":%" PRIu64
                  ",\"head_hash\":\"%s\"\n",
                  holds ? "unsynced" : "cut", found, mark.sequence, mark.hash);
    return 0;
}

/* Locks the live file and finds its end. Appends events for a torn line or missing records. */
static int lock_end(struct audit *log, struct position *end, struct error *err)
{
    SCOPED_BUFFER struct buffer events = {0};
    struct tail tail;

    log->flushed.sequence = 0;
    if (live_lock(&log->fd, log->path, WRITING, &end->size, err) < 0 ||
        tail_read(log->fd, &end->size, &tail, err) < 0 ||
        (tail.head.sequence > 0 && seal_check_usable(&tail.head, &log->key, err) < 0) ||
        head_read(log->head_path, &end->head, err) < 0)
        return -1;
    end->last = tail.head;
    if (tail.torn_size > 0)
        buffer_printf(&events, "\"event\":\"torn\",\"size\":%" PRIu64 ",\"sha256\":\"%s\"\n",
                      tail.torn_size, tail.torn_hash.hex);
    if (add_loss_event(log, end, &events, err) < 0)
        return -1;
    return events.size > 0 ? append(log, events.data, events.size, end, err) : 0;
}

static bool rotation_is_due(const struct audit *log, const struct position *end)
{
    char opening[SEAL_TIME_END];
    int64_t began;

    if (end->size >= log->settings.rotate_size)
        return true;
    return log->settings.retention > 0 && fd_read_at(log->fd, opening, sizeof(opening), 0) == 0 &&
           seal_read_time(opening, sizeof(opening), &began) &&
           calendar_now() - began > MIN(log->settings.retention, ROTATE_AGE);
}

/* The new file gets its "rotation" record, which continues the chain, before it is renamed to the
 * log's name. So after a crash at any point, that name still leads to the end of the chain. */
static int replace_live_file(struct audit *log, const char *live, const char *fresh,
                             struct position *end, struct error *err)
{
    static const char event[] = "\"event\":\"rotation\"";
    const struct archive_path old = archive_path(live, end->last.sequence, "");
    struct position next = {.last = end->last, .head = end->head};
    SCOPED_FD int fd = open(fresh, WRITING | O_EXCL | O_CLOEXEC, 0600);
    struct stat info;

    if (fd < 0 || lock_try(fd, 0) < 0 || fstat(log->fd, &info) < 0 ||
        fchmod(fd, info.st_mode & 0777) < 0)
        return fail_errno(err, "cannot create %s", fresh);
    (void)!fchown(fd, info.st_uid, info.st_gid);
    if (write_events(log, fd, event, strlen(event), &next, err) < 0)
        return -1;
    if (fdatasync(log->fd) < 0 || fdatasync(fd) < 0 || link(live, old.text) < 0 ||
        rename(fresh, live) < 0)
        return fail_errno(err, "cannot rotate it to %s", old.text);
    fd_close(&log->fd);
    log->fd = fd_take(&fd);
    log->rotated = true;
    *end = next;
    return 0;
}

static int rotate(struct audit *log, struct position *end, struct error *err)
{
    SCOPED_ARCHIVES struct archives archives = {0};

    if (archives_list(&archives, log->path, log->fd, err) < 0)
        return -1;
    for (size_t i = 0; i < archives.count; i++) {
        if (archives.ends[i] == end->last.sequence)
            return fail(err, ERROR_AUDIT_ERROR, "an earlier log has left %s: move that away",
                        archive_path(archives.log, archives.ends[i], "").text);
    }
    const struct archive_path fresh = archive_path(archives.log, 0, ".next");
    archive_discard(fresh.text);
    if (replace_live_file(log, archives.log, fresh.text, end, err) < 0) {
        archive_discard(fresh.text);
        return -1;
    }
    if (archive_sync_folder(log->path) < 0)
        return fail_errno(err, "cannot sync its folder");
    end->head.synced = head_mark_of(&end->last);
    return advance_head(log, end, err);
}

int audit_flush(struct audit *log, struct error *err)
{
    struct position end;
    struct error ignored;
    int status = lock_end(log, &end, err);

    /* If rotation fails, the log just keeps growing and nothing is lost. */
    if (status == 0 && rotation_is_due(log, &end))
        rotate(log, &end, &ignored);
    if (status == 0)
        status = append(log, log->queue.data, log->queue.size, &end, err);
    if (status == 0)
        log->flushed = end.last;
    live_unlock(log->fd);
    log->queue.size = 0;
    return status < 0 ? fail_write(log, err) : 0;
}

/* Marks the flushed records as synced in the head. A failure loses nothing: the head then only
 * requires fewer records after a reboot. */
static void mark_synced(struct audit *log)
{
    struct error ignored;
    struct head head;
    uint64_t size;

    if (log->flushed.sequence == 0 || lock_take(log->fd, 0) < 0)
        return;
    /* If the file was rotated or reset meanwhile, the head has already moved past it. */
    if (live_is_current(log->fd, log->path, &size) &&
        head_read(log->head_path, &head, &ignored) == 0 &&
        head.synced.sequence < log->flushed.sequence &&
        head.written.sequence >= log->flushed.sequence) {
        head.synced = head_mark_of(&log->flushed);
        (void)!head_write(log->head_path, &head, &ignored);
    }
    live_unlock(log->fd);
}

int audit_sync(struct audit *log, struct error *err)
{
    if (fdatasync(log->fd) < 0 || (log->began_file && archive_sync_folder(log->path) < 0)) {
        error_set_errno(err, "cannot sync it");
        return fail_write(log, err);
    }
    log->began_file = false;
    mark_synced(log);
    return 0;
}

/* Removes expired archives. A "retention" event is synced first, naming the records to be removed,
 * so that no other loss can be mistaken for expiry. */
static int expire(struct audit *log, const struct archives *archives, struct error *err)
{
    const size_t count = retention_count_expired(archives, &log->settings, &log->key);
    struct position end;
    char event[96];

    if (count == 0)
        return 0;
    snprintf(event, sizeof(event), "\"event\":\"retention\",\"removed_through\":%" PRIu64,
             archives->ends[count - 1]);
    if (lock_end(log, &end, err) < 0 || append(log, event, strlen(event), &end, err) < 0)
        return -1;
    if (fdatasync(log->fd) < 0)
        return fail_errno(err, "cannot sync it");
    for (size_t i = 0; i < count; i++) {
        if (archive_remove(archives->log, archives->ends[i], err) < 0)
            return -1;
    }
    return 0;
}

/* Expires and compresses archives. They are read without the log's lock, so that appends do not
 * wait. */
static int maintain_archives(struct audit *log, struct error *err)
{
    SCOPED_ARCHIVES struct archives archives = {0};
    struct position end;
    int status =
        lock_end(log, &end, err) < 0 ? -1 : archives_list(&archives, log->path, log->fd, err);

    live_unlock(log->fd);
    if (status == 0)
        status = expire(log, &archives, err);
    live_unlock(log->fd);
    log->rotated = false;
    for (size_t i = 0; status == 0 && i < archives.count; i++)
        status = archive_compress(archives.log, archives.ends[i], err);
    return status;
}

int audit_rotate(struct audit *log, struct error *err)
{
    struct position end;
    int status = lock_end(log, &end, err);

    if (status == 0 && end.size > 0)
        status = rotate(log, &end, err);
    live_unlock(log->fd);
    return status < 0 || maintain_archives(log, err) < 0 ? fail_write(log, err) : 0;
}

void audit_close(struct audit *log)
{
    struct error ignored;

    /* Later writers assume that the file's folder entry has been synced. */
    if (log->began_file)
        (void)!archive_sync_folder(log->path);
    if (log->rotated)
        maintain_archives(log, &ignored);
    fd_close(&log->fd);
    buffer_free(&log->queue);
    seal_key_wipe(&log->key);
}
