#include "vmm/policy/history.h"

#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "vmm/base/buffer.h"
#include "vmm/base/calendar.h"
#include "vmm/base/fd.h"
#include "vmm/base/lock.h"
#include "vmm/base/paths.h"
#include "vmm/base/reserve.h"

#define FILE_SIZE_MAX (16 * MIB)
/* More than one key has in the queue by default. A call that has lost its note stays counted. */
#define NOTES_MAX 512
#define MINUTE (60 * SECOND)
#define LIFETIME_MAX (36525 * 86400LL * SECOND)
#define SWEEP_INTERVAL_SECONDS 3600

static bool is_recent(const struct history *history, json_object *time)
{
    return json_object_get_int64(time) > (history->now - MINUTE) / MILLISECOND;
}

static uint64_t count_of(const struct history *history, json_object *entry, bool recent_only)
{
    json_object *recent = json_get(entry, "recent", json_type_array);
    uint64_t count = 0;

    if (!recent_only)
        return json_object_get_uint64(json_get(entry, "count", json_type_int));
    for (size_t i = 0; recent && i < json_object_array_length(recent); i++)
        count += is_recent(history, json_object_array_get_idx(recent, i));
    return count;
}

static uint64_t count_calls(const struct history *history, const char *name, bool recent_only)
{
    uint64_t count = 0;

    if (!history->calls || strcmp(name, "*") != 0)
        return count_of(history, json_get(history->calls, name, json_type_object), recent_only);
    json_object_object_foreach (history->calls, each, entry) {
        (void)each;
        count += count_of(history, entry, recent_only);
    }
    return count;
}

uint64_t history_calls(const struct history *history, const char *name)
{
    return count_calls(history, name, false);
}

uint64_t history_calls_last_minute(const struct history *history, const char *name)
{
    return count_calls(history, name, true);
}

void history_add(struct history *history, const char *name)
{
    json_object *old =
        json_get(json_get(history->calls, name, json_type_object), "recent", json_type_array);
    json_object *entry = json_new_object();
    json_object *recent = json_new_array();

    for (size_t i = 0; old && i < json_object_array_length(old); i++) {
        json_object *time = json_object_array_get_idx(old, i);
        if (is_recent(history, time))
            json_append(recent, json_object_get(time));
    }
    json_append(recent, json_object_new_int64(history->now / MILLISECOND));
    json_set_int(entry, "count", (int64_t)history_calls(history, name) + 1);
    json_set(entry, "recent", recent);
    if (!history->calls)
        history->calls = json_new_object();
    json_set(history->calls, name, entry);
}

void history_note(struct history *history, const char *id, json_object *note)
{
    if (!history->latest)
        history->latest = json_new_object();
    json_set_int(note, "time", history->now / MILLISECOND);
    json_set(history->latest, id, note);
    json_object_object_foreach (history->latest, oldest, value) {
        (void)value;
        if (json_object_object_length(history->latest) <= NOTES_MAX)
            break;
        json_object_object_del(history->latest, oldest);
    }
}

void history_withdraw(struct history *history, const char *name, const char *id)
{
    json_object *time =
        json_get(json_get(history->latest, id, json_type_object), "time", json_type_int);
    json_object *entry = json_get(history->calls, name, json_type_object);
    json_object *recent = json_get(entry, "recent", json_type_array);
    const uint64_t count = count_of(history, entry, false);

    if (!time || count == 0)
        return;
    json_set_int(entry, "count", (int64_t)count - 1);
    for (size_t i = 0; i < json_length(recent); i++) {
        if (json_object_equal(json_object_array_get_idx(recent, i), time)) {
            json_object_array_del_idx(recent, i, 1);
            break;
        }
    }
    if (count == 1)
        json_object_object_del(history->calls, name);
    json_object_object_del(history->latest, id);
}

/* All tasks share one lock file, which is never removed. A history's file name selects the byte to
 * lock. */
static uint64_t lock_byte(const char *file)
{
    char digits[8];

    snprintf(digits, sizeof(digits), "%.7s", file);
    return strtoul(digits, NULL, 16);
}

static bool calls_are_valid(json_object *calls)
{
    int64_t count;

    json_object_object_foreach (calls, name, entry) {
        (void)name;
        if (!json_get_int(entry, "count", 1, INT32_MAX, &count) ||
            !json_get(entry, "recent", json_type_array))
            return false;
    }
    return true;
}

/* Sets *record, for the caller to release, unless the file is missing or has expired. */
static int read_record(struct history *history, const char *file, json_object **record,
                       struct error *err)
{
    SCOPED_FD int fd = openat(history->folder, file, O_RDONLY | O_CLOEXEC);
    SCOPED_BUFFER struct buffer text = {0};
    int64_t version;

    if (fd < 0)
        return errno == ENOENT ? 0 : fail_errno(err, "cannot open it");
    if (buffer_read_fd(&text, fd, "it", FILE_SIZE_MAX, err) < 0)
        return -1;
    SCOPED_JSON json_object *read = json_parse_object(text.data, text.size, err);
    json_object *calls = json_get(read, "calls", json_type_object);
    const char *expires = json_get_text(read, "expires");
    if (json_get_int(read, "version", HISTORY_VERSION + 1, INT64_MAX, &version))
        return fail(err, ERROR_HOST_ERROR, "a later mayfly wrote it");
    if (!json_get_int(read, "version", HISTORY_VERSION, HISTORY_VERSION, &version) || !calls ||
        !calls_are_valid(calls) || !expires || !calendar_parse(expires, &history->expires))
        return fail(err, ERROR_HOST_ERROR,
                    "it is damaged: start a new task, or clear it with 'mayfly task forget'");
    if (history->expires > history->now)
        *record = TAKE(read);
    return 0;
}

/* Leaves `calls` NULL if the file is missing or has expired. */
static int read_history(struct history *history, const char *file, struct error *err)
{
    SCOPED_JSON json_object *record = NULL;

    if (read_record(history, file, &record, err) < 0)
        return -1;
    history->calls = json_object_get(json_get(record, "calls", json_type_object));
    history->latest = json_object_get(json_get(record, "latest", json_type_object));
    return 0;
}

static struct sha256_digest file_of(const char *task, const char *owner)
{
    struct sha256 name;

    /* The owner's NUL is hashed as a separator, since no task id can contain one. */
    sha256_begin(&name);
    if (owner)
        sha256_add(&name, owner, strlen(owner) + 1);
    sha256_add(&name, task, strlen(task));
    return sha256_end(&name);
}

static int lock_history(struct history *history, struct error *err)
{
    history->lock = openat(history->folder, "lock", O_RDWR | O_CREAT | O_CLOEXEC, 0600);
    if (history->lock < 0 || lock_take(history->lock, lock_byte(history->file.hex)) < 0)
        return fail_errno(err, "cannot lock the history of task '%s'", history->task);
    return 0;
}

int history_open(struct history *history, const char *task, struct error *err)
{
    history->task = task;
    history->file = file_of(task, history->owner);
    history->folder = paths_open_state(HISTORY_FOLDER, err);
    if (history->folder < 0 || lock_history(history, err) < 0)
        return -1;
    history->now = calendar_now();
    if (read_history(history, history->file.hex, err) < 0)
        return fail_within(err, "cannot use " HISTORY_FOLDER "/%s, the history of task '%s'",
                           history->file.hex, task);
    return 0;
}

static void sweep_file(const struct history *history, const char *file)
{
    struct history other = {.folder = history->folder, .now = history->now};
    struct error ignored;
    struct stat info;

    /* A file's mtime is set to its expiry, so unexpired files need not be read. */
    if (strlen(file) != 2 * SHA256_SIZE || fstatat(history->folder, file, &info, 0) < 0 ||
        info.st_mtim.tv_sec > history->now / SECOND || lock_try(history->lock, lock_byte(file)) < 0)
        return;
    if (read_history(&other, file, &ignored) == 0 && !other.calls)
        unlinkat(history->folder, file, 0);
    json_release(&other.calls);
    json_release(&other.latest);
    lock_release(history->lock, lock_byte(file));
}

/* Removes expired histories. The lock file's mtime records the last sweep. */
static void sweep(const struct history *history)
{
    struct stat info;

    if (fstat(history->lock, &info) < 0 ||
        info.st_mtim.tv_sec + SWEEP_INTERVAL_SECONDS > history->now / SECOND ||
        futimens(history->lock, NULL) < 0)
        return;
    DIR *folder = opendir(fd_path(history->folder).text);
    if (!folder)
        return;
    /* cppcheck-suppress readdirCalled ; the stream is not shared */
    for (const struct dirent *entry; (entry = readdir(folder));)
        sweep_file(history, entry->d_name);
    closedir(folder);
}

int history_save(struct history *history, int64_t lifetime, struct error *err)
{
    SCOPED_JSON json_object *record = json_new_object();
    char temporary[sizeof(history->file.hex) + 4];
    size_t size;

    history->expires = MAX(history->expires, history->now + MIN(lifetime, LIFETIME_MAX));
    json_set_int(record, "version", HISTORY_VERSION);
    json_set_text(record, "task", history->task);
    json_set_text(record, "key", history->owner_name);
    json_set_text(record, "key_id", history->owner);
    json_set_text(record, "expires", calendar_format(history->expires).text);
    if (history->latest)
        json_set(record, "latest", json_object_get(history->latest));
    json_set(record, "calls", json_object_get(history->calls));
    const char *text = json_format(record, false, &size);
    const struct timespec times[] = {{.tv_nsec = UTIME_OMIT},
                                     {.tv_sec = history->expires / SECOND}};

    snprintf(temporary, sizeof(temporary), "%s.new", history->file.hex);
    SCOPED_FD int fd =
        openat(history->folder, temporary, O_WRONLY | O_CREAT | O_TRUNC | O_CLOEXEC, 0600);
    if (fd < 0 || reserve_write_all(fd, text, size, RESERVE_FOR_RECORDS) < 0 ||
        futimens(fd, times) < 0 || fdatasync(fd) < 0 ||
        renameat(history->folder, temporary, history->folder, history->file.hex) < 0 ||
        (fsync(history->folder) < 0 && errno != EINVAL))
        return fail_errno(err, "cannot save the history of task '%s'", history->task);
    return 0;
}

void history_close(struct history *history)
{
    if (history->lock >= 0) {
        lock_release(history->lock, lock_byte(history->file.hex));
        sweep(history);
    }
    json_release(&history->calls);
    json_release(&history->latest);
    fd_close(&history->lock);
    fd_close(&history->folder);
}

/* NULL for a history that is missing, expired or damaged. */
static json_object *describe_file(int folder, const char *file)
{
    struct history history = {.folder = folder, .now = calendar_now()};
    SCOPED_JSON json_object *record = NULL;
    struct error ignored;

    if (read_record(&history, file, &record, &ignored) < 0 || !json_get_text(record, "task"))
        return NULL;
    const char *task = json_get_text(record, "task");
    const char *key = json_get_text(record, "key");
    json_object *about = json_new_object();
    json_object *counts = json_new_object();

    json_object *stored = json_get(record, "calls", json_type_object);
    json_object_object_foreach (stored, name, entry) {
        json_set_int(counts, name, (int64_t)count_of(&history, entry, false));
    }
    json_set_text(about, "task", task);
    json_set_text(about, "key", key || !strcmp(file, file_of(task, NULL).hex) ? key : "?");
    json_set_text(about, "key_id", json_get_text(record, "key_id"));
    json_set_text(about, "expires", json_get_text(record, "expires"));
    json_set(about, "calls", counts);
    return about;
}

/* What describe_file() gives for each history, by the name of its file. */
static json_object *describe_all(int folder, struct error *err)
{
    DIR *entries = opendir(fd_path(folder).text);

    if (!entries) {
        error_set_errno(err, "cannot list " HISTORY_FOLDER "/ in the state folder");
        return NULL;
    }
    json_object *all = json_new_object();
    /* cppcheck-suppress readdirCalled ; the stream is not shared */
    for (const struct dirent *entry; (entry = readdir(entries));) {
        json_object *about =
            strlen(entry->d_name) == 2 * SHA256_SIZE ? describe_file(folder, entry->d_name) : NULL;
        if (about)
            json_set(all, entry->d_name, about);
    }
    closedir(entries);
    return all;
}

static int by_task(const void *a, const void *b)
{
    return strcmp(json_get_text(*(json_object *const *)a, "task"),
                  json_get_text(*(json_object *const *)b, "task"));
}

json_object *history_list(struct error *err)
{
    SCOPED_FD int folder = paths_open_state(HISTORY_FOLDER, err);
    SCOPED_JSON json_object *all = folder < 0 ? NULL : describe_all(folder, err);

    if (!all)
        return NULL;
    json_object *list = json_new_array();
    json_object_object_foreach (all, file, about) {
        (void)file;
        json_append(list, json_object_get(about));
    }
    json_object_array_sort(list, by_task);
    return list;
}

/* Sets history->file to the task's only history whose API key is named `key`. A NULL `key` matches
 * any. */
static int search_by_key_name(struct history *history, const char *key, struct error *err)
{
    SCOPED_JSON json_object *all = describe_all(history->folder, err);
    char state[PATH_MAX];
    size_t count = 0;

    if (!all || paths_state(state, err) < 0)
        return -1;
    json_object_object_foreach (all, file, about) {
        const char *name = json_get_text(about, "key");
        if (strcmp(json_get_text(about, "task"), history->task) != 0 ||
            (key && (!name || strcmp(name, key) != 0)))
            continue;
        snprintf(history->file.hex, sizeof(history->file.hex), "%s", file);
        count++;
    }
    if (count == 0)
        return fail(err, ERROR_NOT_FOUND,
                    "it has no history%s in %.400s: 'mayfly task list' shows those that do",
                    key ? " under that key" : "", state);
    if (count > 1)
        return fail(err, ERROR_BAD_USAGE,
                    "%zu API keys have a task of that id: give --key with the name or id of one, "
                    "which 'mayfly task list --json' shows",
                    count);
    return 0;
}

json_object *history_find(struct history *history, const char *task, const char *key,
                          struct error *err)
{
    history->task = task;
    history->file = file_of(task, key);
    history->now = calendar_now();
    history->folder = paths_open_state(HISTORY_FOLDER, err);
    if (history->folder < 0 ||
        (faccessat(history->folder, history->file.hex, F_OK, 0) < 0 &&
         search_by_key_name(history, key, err) < 0) ||
        lock_history(history, err) < 0)
        return NULL;
    json_object *about = describe_file(history->folder, history->file.hex);
    if (about)
        return about;
    about = json_new_object();
    json_set_text(about, "task", task);
    json_set_text(about, "key_id", key);
    return about;
}

int history_remove(const struct history *history, struct error *err)
{
    if (unlinkat(history->folder, history->file.hex, 0) < 0 && errno != ENOENT)
        return fail_errno(err, "cannot remove " HISTORY_FOLDER "/%s", history->file.hex);
    return 0;
}
