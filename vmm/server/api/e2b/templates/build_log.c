#include "vmm/server/api/e2b/templates/build_log.h"

#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <string.h>
#include <sys/file.h>
#include <unistd.h>

#include "vmm/base/calendar.h"
#include "vmm/base/fd.h"
#include "vmm/base/memory.h"
#include "vmm/base/room.h"
#include "vmm/base/unicode.h"
#include "vmm/server/api/e2b/templates/cache_folder.h"
#include "vmm/server/api/e2b/templates/store.h"

#define FOLDER "logs"
#define LOGS_MAX 64
/* Past the first, only mayfly's own entries are added. */
#define OUTPUT_SIZE_MAX (2 * MIB)
#define LOG_SIZE_MAX (3 * MIB)
#define MESSAGE_MAX 1024
#define TAIL_ENTRIES 10

int build_log_open(struct build_log *log, const struct tenant *tenant, const char *id,
                   struct error *err)
{
    SCOPED_FD int folder = template_folder(tenant, FOLDER, err);

    if (folder < 0)
        return -1;
    cache_folder_trim(folder, (struct cache_usage){UINT64_MAX, LOGS_MAX - 1}, INT64_MAX);
    log->tail = json_new_array();
    log->file = openat(folder, id, O_RDWR | O_CREAT | O_TRUNC | O_CLOEXEC, 0600);
    if (log->file < 0 || flock(log->file, LOCK_EX | LOCK_NB) < 0)
        return fail_state_write(err, "cannot make the build's log");
    return 0;
}

void build_log_close(struct build_log *log)
{
    fd_close(&log->file);
    buffer_free(&log->line);
    json_release(&log->tail);
}

/* A client prints the entries on its terminal, and they have text from guests and registries. */
static json_object *new_visible_text(const char *message)
{
    SCOPED_FREE char *cut = text_copy_n(message, strnlen(message, MESSAGE_MAX));
    SCOPED_BUFFER struct buffer text = {0};

    for (const char *at = cut; *at;) {
        const size_t words = strcspn(at, "\t\n");
        const size_t spaces = strspn(at + words, "\t\n");

        unicode_append_visible(&text, at, words);
        buffer_append(&text, at + words, spaces);
        at += words + spaces;
    }
    return json_object_new_string(text.data ?: "");
}

static json_object *new_entry(const struct build_log *log, const char *level, const char *message)
{
    json_object *entry = json_new_object();

    json_set_text(entry, "timestamp", calendar_format(calendar_now()).text);
    json_set_text(entry, "level", level);
    json_set(entry, "message", new_visible_text(message));
    if (*log->step)
        json_set_text(entry, "step", log->step);
    return entry;
}

static void write_entry(struct build_log *log, json_object *entry)
{
    SCOPED_FREE char *line = text_format("%s\n", json_format(entry, false, NULL));
    const size_t size = strlen(line);

    if (log->size + size <= LOG_SIZE_MAX &&
        room_write_at(log->file, line, size, log->size, log->size) == 0)
        log->size += size;
}

static void end_line(struct build_log *log)
{
    if (log->line.size == 0)
        return;
    json_object *entry = new_entry(log, "info", log->line.data);
    buffer_free(&log->line);
    if (json_length(log->tail) == TAIL_ENTRIES)
        json_object_array_del_idx(log->tail, 0, 1);
    json_append(log->tail, entry);
    if (log->size < OUTPUT_SIZE_MAX) {
        write_entry(log, entry);
    } else if (!log->is_full) {
        log->is_full = true;
        build_log_say(log, "warn", "The log is full: further output is left out");
    }
}

void build_log_begin_step(struct build_log *log, const char *step)
{
    end_line(log);
    json_object_array_del_idx(log->tail, 0, json_length(log->tail));
    snprintf(log->step, sizeof(log->step), "%s", step);
}

void build_log_say(struct build_log *log, const char *level, const char *format, ...)
{
    va_list arguments;

    end_line(log);
    va_start(arguments, format);
    SCOPED_FREE char *message = text_vformat(format, arguments);
    va_end(arguments);
    SCOPED_JSON json_object *entry = new_entry(log, level, message);
    write_entry(log, entry);
}

/* ASCII's control characters are common in output, so they are left out and not escaped. */
void build_log_output(struct build_log *log, const char *data, size_t size)
{
    for (size_t i = 0; i < size; i++) {
        const unsigned char byte = (unsigned char)data[i];
        const bool starts_character = (byte & 0xc0) != 0x80;

        if (byte == '\n' || byte == '\r' ||
            log->line.size >= MESSAGE_MAX - (starts_character ? 4 : 0))
            end_line(log);
        if (byte == '\t' || (byte >= ' ' && byte != 0x7f))
            buffer_append(&log->line, &byte, 1);
    }
}

static int open_log(const struct tenant *tenant, const char *id)
{
    struct error ignored;
    SCOPED_FD int folder = template_folder(tenant, FOLDER, &ignored);

    return openat(folder, id, O_RDONLY | O_CLOEXEC);
}

bool build_log_is_open(const struct tenant *tenant, const char *id)
{
    SCOPED_FD int file = open_log(tenant, id);

    return file < 0 ? errno != ENOENT : flock(file, LOCK_SH | LOCK_NB) < 0;
}

void build_log_remove(const struct tenant *tenant, const char *id)
{
    struct error ignored;
    SCOPED_FD int folder = template_folder(tenant, FOLDER, &ignored);

    unlinkat(folder, id, 0);
}

/* A last line with no end is still being written. */
json_object *build_log_read(const struct tenant *tenant, const char *id, int64_t offset,
                            int64_t limit, struct error *err)
{
    SCOPED_FD int file = open_log(tenant, id);
    SCOPED_JSON json_object *entries = json_new_array();
    SCOPED_BUFFER struct buffer text = {0};

    if (file < 0 && errno == ENOENT)
        return TAKE(entries);
    if (buffer_read_fd(&text, file, "the build's log", LOG_SIZE_MAX, err) < 0)
        return NULL;
    for (const char *at = text.data, *end; limit > 0 && (end = strchr(at, '\n')); at = end + 1) {
        if (offset-- > 0)
            continue;
        json_object *entry = json_parse_object(at, (size_t)(end - at), err);
        if (!entry)
            return NULL;
        json_append(entries, entry);
        limit--;
    }
    return TAKE(entries);
}
