#include "vmm/audit/retention.h"

#include <fcntl.h>
#include <stdio.h>
#include <string.h>
#include <sys/stat.h>

#include "vmm/audit/reader.h"
#include "vmm/base/calendar.h"
#include "vmm/base/fd.h"
#include "vmm/base/units.h"

#define FOR_EVER INT64_MAX

struct scan {
    const struct audit_settings *settings;
    const struct seal_key *key;
    int64_t now;
    uint64_t first; /* the numbers of the first and the last record seen */
    uint64_t last;
    uint64_t removed_through; /* by the retention events seen */
};

/* The log's own events belong to no policy, and expire with the records around them. */
static bool is_own_event(const struct audit_line *line)
{
    static const char *const events[] = {"rotation", "retention", "torn", "unsynced", "reset"};

    for (size_t i = 0; i < ARRAY_LEN(events); i++) {
        if (seal_is_event(line->text, line->size, events[i]))
            return true;
    }
    return false;
}

static int64_t stated_period(const struct scan *scan, const struct audit_line *line)
{
    const char *after_event = strchr(line->text + MIN(line->size, SEAL_EVENT_START), ',');
    struct units_text text;
    struct error ignored;
    int64_t period;

    if (!after_event || strncmp(after_event, RETENTION_MEMBER, strlen(RETENTION_MEMBER)) != 0)
        return scan->settings->expire_unlimited || is_own_event(line) ? 0 : FOR_EVER;
    const char *value = after_event + strlen(RETENTION_MEMBER);
    snprintf(text.text, sizeof(text.text), "%.*s", (int)strcspn(value, "\""), value);
    return units_parse_duration(text.text, &period, &ignored) < 0 ? FOR_EVER : period;
}

/* A broken chain never expires. Otherwise anyone who can write to the folder could change a record,
 * or remove one with a long retention. The key's holder would then delete the file and seal a
 * "retention" event for it. */
static bool is_next(const struct scan *scan, const struct audit_line *line, const struct seal *seal)
{
    return seal_holds(line->text, line->size, scan->key, seal) &&
           (seal->sequence == scan->last + 1 ||
            (scan->last == 0 && seal_is_event(line->text, line->size, "rotation")));
}

/* Stops the reading at the first record that must stay. A torn line is not a record. */
static int check_expired(void *context, const struct audit_line *line, struct error *err)
{
    struct scan *scan = context;
    struct seal seal;
    int64_t time;

    (void)err;
    if (!seal_parse(line->text, line->size, &seal))
        return 0;
    if (!is_next(scan, line, &seal) || !seal_read_time(line->text, line->size, &time))
        return -1;
    if (scan->first == 0)
        scan->first = seal.sequence;
    scan->last = seal.sequence;
    const int64_t stated = stated_period(scan, line);
    return scan->now - time > MAX(stated, scan->settings->retention) ? 0 : -1;
}

/* The mtime only lets a recent file be skipped unread. The records' own times decide. */
static bool has_expired(struct scan *scan, const char *log, uint64_t end)
{
    struct archive_path name;
    SCOPED_FD int fd = archive_open(log, end, &name);
    struct error ignored;
    struct stat info;

    return fd >= 0 && fstat(fd, &info) == 0 &&
           info.st_mtim.tv_sec <= (scan->now - scan->settings->retention) / SECOND &&
           audit_read_archive(fd_take(&fd), name.text, check_expired, scan, &ignored) == 0 &&
           scan->last == end;
}

static int note_removal(void *context, const struct audit_line *line, struct error *err)
{
    struct scan *scan = context;
    struct seal seal;
    int64_t through;

    if (!seal_is_event(line->text, line->size, "retention") ||
        !seal_parse(line->text, line->size, &seal) ||
        !seal_holds(line->text, line->size, scan->key, &seal))
        return 0;
    SCOPED_JSON json_object *record = json_parse_object(line->text, line->size, err);
    if (json_get_int(record, "removed_through", 0, INT64_MAX, &through))
        scan->removed_through = MAX(scan->removed_through, (uint64_t)through);
    return 0;
}

/* Whether a "retention" event covers the records before the oldest file. If someone deleted them, a
 * new event would hide that. The search starts at the newest file, where the last such event
 * usually is. */
static bool start_is_accounted_for(struct scan *scan, const struct archives *archives)
{
    struct archive_path name;
    struct error ignored;

    for (size_t i = archives->count + 1; i-- > 0 && scan->first > scan->removed_through + 1;) {
        const int fd = i == archives->count ? open(archives->log, O_RDONLY | O_CLOEXEC)
                                            : archive_open(archives->log, archives->ends[i], &name);
        if (fd >= 0)
            (void)!audit_read_archive(fd, archives->log, note_removal, scan, &ignored);
    }
    return scan->first <= scan->removed_through + 1;
}

size_t retention_count_expired(const struct archives *archives,
                               const struct audit_settings *settings, const struct seal_key *key)
{
    struct scan scan = {settings, key, .now = calendar_now()};
    size_t count = 0;

    while (settings->retention > 0 && count < archives->count &&
           has_expired(&scan, archives->log, archives->ends[count]))
        count++;
    return count > 0 && start_is_accounted_for(&scan, archives) ? count : 0;
}
