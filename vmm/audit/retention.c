#include "vmm/audit/retention.h"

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
    uint64_t last; /* the number of the last record seen */
};

/* The log's own events belong to no policy, and go with the records around them. */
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

/* Anyone who can write the folder could change a record, or take out one with a long period, and
 * would then have the key's holder vouch for the removal. So a broken chain does not expire. */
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
    scan->last = seal.sequence;
    const int64_t stated = stated_period(scan, line);
    return scan->now - time > MAX(stated, scan->settings->retention) ? 0 : -1;
}

/* The file's own time only saves reading it. */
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

size_t retention_count_expired(const struct archives *archives,
                               const struct audit_settings *settings, const struct seal_key *key)
{
    struct scan scan = {settings, key, .now = calendar_now()};
    size_t count = 0;

    while (settings->retention > 0 && count < archives->count &&
           has_expired(&scan, archives->log, archives->ends[count]))
        count++;
    return count;
}
