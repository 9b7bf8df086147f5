#include "vmm/policy/approval.h"

#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <poll.h>
#include <stdio.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "vmm/base/calendar.h"
#include "vmm/base/fd.h"
#include "vmm/base/identity.h"
#include "vmm/base/lock.h"
#include "vmm/base/memory.h"
#include "vmm/base/paths.h"
#include "vmm/base/reaper.h"
#include "vmm/base/reserve.h"
#include "vmm/base/unicode.h"
#include "vmm/policy/hook.h"

#define FOLDER "approvals"
#define FILE_SIZE_MAX (256 * MIB)
/* A lasting request that nobody has come back for is removed this long after it expired. */
#define ABANDONED_AFTER (7 * 86400 * SECOND)
#define POLL_INTERVAL (50 * MILLISECOND)

/* Offsets of the byte-range locks on a request's file. */
enum {
    LOCK_WAITING, /* held by the caller for as long as it waits */
    LOCK_CONTENT, /* held by whoever reads or writes the file */
};

static bool is_id(const char *id)
{
    return *id && !id[strspn(id, "abcdefghijklmnopqrstuvwxyz0123456789-")];
}

static void format_line(struct buffer *line, json_object *value)
{
    size_t size;
    const char *text = json_format(value, false, &size);

    unicode_append_valid(line, text, size);
    buffer_append(line, "\n", 1);
}

static int64_t expiry_of(json_object *request)
{
    const char *text = json_get_text(request, "expires");
    int64_t expires;

    return text && calendar_parse(text, &expires) ? expires : 0;
}

/* Whether the file holds this same request, from an earlier process. If so, the request takes that
 * one's times. `line` gets the request as it is in the file. */
static bool was_asked(int fd, json_object *request, struct buffer *line)
{
    SCOPED_BUFFER struct buffer text = {0};
    struct error ignored;

    if (buffer_read_fd(&text, fd, "it", FILE_SIZE_MAX, &ignored) < 0 || text.size == 0)
        return false;
    SCOPED_JSON json_object *earlier =
        json_parse_object(text.data, strcspn(text.data, "\n"), &ignored);
    SCOPED_JSON json_object *same = json_copy(request);
    json_set_text(same, "asked", json_get_text(earlier, "asked"));
    json_set_text(same, "expires", json_get_text(earlier, "expires"));
    format_line(line, same);
    if (line->size > text.size || memcmp(line->data, text.data, line->size) != 0) {
        buffer_free(line);
        return false;
    }
    json_set_text(request, "expires", json_get_text(earlier, "expires"));
    return true;
}

/* Leaves the file's position at the end of the request, where the answer will be. */
static int publish(int fd, json_object *request, struct buffer *line, struct error *err)
{
    if (lock_take(fd, LOCK_CONTENT) < 0 || lock_try(fd, LOCK_WAITING) < 0)
        return fail_errno(err, "cannot lock the request for approval");
    if (!was_asked(fd, request, line)) {
        format_line(line, request);
        if (ftruncate(fd, 0) < 0 || lseek(fd, 0, SEEK_SET) < 0 ||
            reserve_write_all(fd, line->data, line->size, RESERVE_FOR_RECORDS) < 0)
            return fail_errno(err, "cannot store the request for approval");
    }
    lseek(fd, (off_t)line->size, SEEK_SET);
    lock_release(fd, LOCK_CONTENT);
    return 0;
}

static bool is_answered(const struct approval *approval)
{
    struct stat info;

    return fstat(approval->file, &info) < 0 || (size_t)info.st_size != approval->size;
}

bool approval_wait(const struct approval *approval, int cancel)
{
    while (!is_answered(approval) && clock_now() < approval->deadline) {
        if (fd_wait(cancel, POLLIN, MIN(approval->deadline, clock_now() + POLL_INTERVAL)) == 0)
            return false;
    }
    return true;
}

/* Reads the answer, which follows the request in the file. The content lock stays held, so that no
 * answer can be written after this. */
static json_object *read_answer(int fd, const char *digest, bool cancelled, struct error *err)
{
    SCOPED_BUFFER struct buffer text = {0};

    if (lock_take(fd, LOCK_CONTENT) < 0) {
        error_set_errno(err, "cannot read the answer to the request for approval");
        return NULL;
    }
    if (buffer_read_fd(&text, fd, "the answer", MIB, err) < 0)
        return NULL;
    if (text.size == 0 || cancelled) {
        json_object *none = json_new_object();
        json_set_text(none, "answer", cancelled ? "cancelled" : "expired");
        json_set_text(none, "request_sha256", digest);
        return none;
    }
    SCOPED_JSON json_object *answer = json_parse_object(text.data, text.size - 1, err);
    const char *covered = json_get_text(answer, "request_sha256");
    if (covered && !strcmp(covered, digest) && json_get_text(answer, "answer"))
        return TAKE(answer);
    error_set(err, ERROR_APPROVAL_ERROR, "the answer is not for this request, which was changed");
    return NULL;
}

int approval_open(struct approval *approval, const struct approval_settings *settings,
                  json_object *request, bool lasting, struct error *err)
{
    const char *id = json_get_text(request, "id");
    const int64_t now = calendar_now();
    SCOPED_BUFFER struct buffer line = {0};

    *approval = APPROVAL_NONE;
    approval->lasting = lasting;
    approval->folder = paths_open_state(FOLDER, err);
    json_set_int(request, "version", APPROVAL_VERSION);
    if (lasting)
        json_set_flag(request, "lasting", true);
    json_set_text(request, "asked", calendar_format(now).text);
    json_set_text(request, "expires", calendar_format(now + (int64_t)settings->timeout).text);
    if (approval->folder < 0)
        return -1;
    approval->file =
        openat(approval->folder, id,
               O_RDWR | O_CREAT | O_NOFOLLOW | O_CLOEXEC | (lasting ? 0 : O_EXCL), 0600);
    if (approval->file < 0)
        return fail_errno(err, "cannot store the request for approval");
    approval->id = text_copy(id);
    if (publish(approval->file, request, &line, err) < 0) {
        approval->lasting = false;
        return -1;
    }
    approval->deadline = clock_now() + expiry_of(request) - calendar_now();
    approval->size = line.size;
    approval->digest = sha256_of(line.data, line.size);
    /* The hook runs again after a restart, since the first one may not have got through. */
    if (is_answered(approval) || approval->deadline < clock_now())
        return 0;
    approval->has_hook = settings->hook.count > 0;
    return hook_start(&approval->hook, settings, id, &line, err);
}

void approval_remove(const char *id)
{
    struct error ignored;
    SCOPED_FD int folder = paths_open_state(FOLDER, &ignored);

    unlinkat(folder, id, 0);
}

static void withdraw(struct approval *approval)
{
    if (approval->id && !approval->lasting)
        unlinkat(approval->folder, approval->id, 0);
    free(TAKE(approval->id));
    fd_close(&approval->file);
    fd_close(&approval->folder);
}

json_object *approval_await(struct approval *approval, int cancel, struct error *err)
{
    const bool cancelled = !approval_wait(approval, cancel);
    json_object *answer = read_answer(approval->file, approval->digest.hex, cancelled, err);

    /* One that was cancelled must not be answerable any longer. */
    approval->lasting &= !cancelled;
    withdraw(approval);
    if (answer && approval->has_hook)
        json_set_int(answer, "hook_status", hook_finish(&approval->hook));
    return answer;
}

void approval_close(struct approval *approval)
{
    withdraw(approval);
    reaper_stop(&approval->hook);
}

/* Opens and locks a request, and reads its line. Returns the request only if it is still waiting.
 * Its expiry is checked, because a caller that was stopped still waits after its deadline. */
static json_object *open_waiting(int folder, const char *id, int *fd, struct buffer *line)
{
    struct error ignored;

    *fd = is_id(id) ? openat(folder, id, O_RDWR | O_NOFOLLOW | O_CLOEXEC) : -1;
    if (*fd < 0 || lock_take(*fd, LOCK_CONTENT) < 0 ||
        buffer_read_fd(line, *fd, id, FILE_SIZE_MAX, &ignored) < 0 || line->size == 0)
        return NULL;
    const size_t size = strcspn(line->data, "\n");
    SCOPED_JSON json_object *request = json_parse_object(line->data, size, &ignored);
    const int64_t left = expiry_of(request) - calendar_now();
    if (!lock_is_held(*fd, LOCK_WAITING) &&
        (!json_get_flag(request, "lasting") || left < -ABANDONED_AFTER)) {
        unlinkat(folder, id, 0); /* its caller was killed */
        return NULL;
    }
    return size == line->size - 1 && left > 0 ? TAKE(request) : NULL;
}

static int compare_age(const void *a, const void *b)
{
    return strcmp(json_get_text(*(json_object *const *)a, "asked"),
                  json_get_text(*(json_object *const *)b, "asked"));
}

json_object *approval_list(approval_filter *filter, void *context, struct error *err)
{
    SCOPED_FD int folder = paths_open_state(FOLDER, err);
    DIR *entries = folder < 0 ? NULL : opendir(fd_path(folder).text);

    if (!entries) {
        if (folder >= 0)
            error_set_errno(err, "cannot list the requests for approval");
        return NULL;
    }
    SCOPED_JSON json_object *list = json_new_array();
    int wanted = 1;
    /* cppcheck-suppress readdirCalled ; the stream is not shared */
    for (const struct dirent *entry; wanted >= 0 && (entry = readdir(entries));) {
        SCOPED_BUFFER struct buffer line = {0};
        SCOPED_FD int fd = -1;
        struct stat info;

        if (filter && (fstatat(folder, entry->d_name, &info, 0) < 0 ||
                       (wanted = filter(context, entry->d_name, (size_t)info.st_size, err)) <= 0))
            continue;
        SCOPED_JSON json_object *request = open_waiting(folder, entry->d_name, &fd, &line);
        if (json_get_text(request, "asked"))
            json_append(list, TAKE(request));
    }
    closedir(entries);
    json_object_array_sort(list, compare_age);
    return wanted < 0 ? NULL : TAKE(list);
}

int approval_answer(const char *id, bool allow, const char *reason, json_object *by,
                    struct error *err)
{
    SCOPED_FD int folder = paths_open_state(FOLDER, err);
    SCOPED_BUFFER struct buffer request = {0};
    SCOPED_BUFFER struct buffer line = {0};
    SCOPED_JSON json_object *answer = json_new_object();

    if (folder < 0)
        return -1;
    SCOPED_FD int fd = -1;
    SCOPED_JSON json_object *asked = open_waiting(folder, id, &fd, &request);
    if (!asked)
        return fail(err, ERROR_NOT_FOUND,
                    "no call '%s' is waiting: it may have been answered or have expired; "
                    "'mayfly approvals list' shows those that wait",
                    id);
    json_set_text(answer, "answer", allow ? "allowed" : "denied");
    json_set_text(answer, "request_sha256", sha256_of(request.data, request.size).hex);
    json_set(answer, "by", by ? json_object_get(by) : identity_describe());
    if (reason)
        json_set_text(answer, "reason", reason);
    format_line(&line, answer);
    if (reserve_write_all(fd, line.data, line.size, RESERVE_FOR_RECORDS) < 0 || fdatasync(fd) < 0 ||
        (fsync(folder) < 0 && errno != EINVAL))
        return fail_errno(err, "cannot answer '%s'", id);
    return 0;
}
