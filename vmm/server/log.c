#include "vmm/server/log.h"

#include <poll.h>
#include <unistd.h>

#include "vmm/base/calendar.h"
#include "vmm/base/fd.h"
#include "vmm/base/thread.h"
#include "vmm/base/unicode.h"
#include "vmm/server/metrics.h"

#define READER_TIMEOUT (1 * SECOND)

static const struct metric dropped = {"mayfly_log_lines_dropped_total",
                                      "Lines of the log that its reader was too slow to take."};

/* Drops the line if stderr stays blocked, so that a stalled reader cannot stop the server. The
 * audit log is the authoritative record. */
static void write_line(const struct buffer *line)
{
    static pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER;
    static bool stalled;
    HOLD(&mutex);

    stalled = fd_wait(STDERR_FILENO, POLLOUT, clock_now() + (stalled ? 0 : READER_TIMEOUT)) < 0;
    if (stalled || fd_write_all(STDERR_FILENO, line->data, line->size) < 0)
        metrics_count(&dropped, "");
}

void log_event(const char *event, json_object *details)
{
    SCOPED_JSON json_object *members = details ? details : json_new_object();
    SCOPED_JSON json_object *record = json_new_object();
    SCOPED_BUFFER struct buffer line = {0};
    size_t size;

    json_set_text(record, "time", calendar_format(calendar_now()).text);
    json_set_text(record, "event", event);
    json_object_object_foreach (members, key, value) {
        json_set(record, key, json_object_get(value));
    }
    const char *text = json_format(record, false, &size);
    unicode_append_visible(&line, text, size);
    buffer_append(&line, "\n", 1);
    write_line(&line);
}

void log_failure(const char *event, const struct error *err)
{
    json_object *details = json_new_object();

    json_set_text(details, "error", error_code_name(err->code));
    json_set_text(details, "message", err->message);
    log_event(event, details);
}
