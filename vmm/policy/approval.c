#include "vmm/policy/approval.h"

#include <dirent.h>
#include <fcntl.h>
#include <poll.h>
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

static int publish(int fd, const struct buffer *line, struct error *err)
{
    if (lock_take(fd, LOCK_CONTENT) < 0 || lock_try(fd, LOCK_WAITING) < 0 ||
        reserve_write_all(fd, line->data, line->size, RESERVE_FOR_RECORDS) < 0)
        return fail_errno(err, "cannot store the request for approval");
    lock_release(fd, LOCK_CONTENT);
    return 0;
}

/* Returns false if cancelled. */
static bool wait_for_growth(int fd, size_t size, int cancel, int64_t deadline)
{
    struct stat info;

    while (fstat(fd, &info) == 0 && (size_t)info.st_size == size && clock_now() < deadline) {
        if (fd_wait(cancel, POLLIN, MIN(deadline, clock_now() + POLL_INTERVAL)) == 0)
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
                  json_object *request, struct error *err)
{
    const char *id = json_get_text(request, "id");
    SCOPED_BUFFER struct buffer line = {0};

    *approval = APPROVAL_NONE;
    approval->deadline = clock_now() + (int64_t)settings->timeout;
    approval->folder = paths_open_state(FOLDER, err);
    json_set_int(request, "version", APPROVAL_VERSION);
    json_set_text(request, "asked", calendar_format(calendar_now()).text);
    json_set_text(request, "expires",
                  calendar_format(calendar_now() + (int64_t)settings->timeout).text);
    if (approval->folder < 0)
        return -1;
    format_line(&line, request);
    approval->file = openat(approval->folder, id, O_RDWR | O_CREAT | O_EXCL | O_CLOEXEC, 0600);
    if (approval->file < 0)
        return fail_errno(err, "cannot store the request for approval");
    approval->id = text_copy(id);
    approval->has_hook = settings->hook.count > 0;
    approval->size = line.size;
    approval->digest = sha256_of(line.data, line.size);
    if (publish(approval->file, &line, err) < 0)
        return -1;
    return hook_start(&approval->hook, settings, id, &line, err);
}

static void withdraw(struct approval *approval)
{
    if (approval->id)
        unlinkat(approval->folder, approval->id, 0);
    free(TAKE(approval->id));
    fd_close(&approval->file);
    fd_close(&approval->folder);
}

json_object *approval_await(struct approval *approval, int cancel, struct error *err)
{
    const bool cancelled =
        !wait_for_growth(approval->file, approval->size, cancel, approval->deadline);
    json_object *answer = read_answer(approval->file, approval->digest.hex, cancelled, err);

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

/* Opens and locks a request that is still waiting, and reads its line. Returns -1 for any other. */
static int open_waiting(int folder, const char *id, struct buffer *line)
{
    SCOPED_FD int fd = is_id(id) ? openat(folder, id, O_RDWR | O_NOFOLLOW | O_CLOEXEC) : -1;
    struct error ignored;

    if (fd < 0 || lock_take(fd, LOCK_CONTENT) < 0 ||
        buffer_read_fd(line, fd, id, FILE_SIZE_MAX, &ignored) < 0 || line->size == 0)
        return -1;
    if (!lock_is_held(fd, LOCK_WAITING)) {
        unlinkat(folder, id, 0); /* its caller was killed */
        return -1;
    }
    return strcspn(line->data, "\n") == line->size - 1 ? fd_take(&fd) : -1;
}

/* The expiry is checked too, because a caller that was stopped, or whose machine slept, still waits
 * after its deadline. */
static bool is_unexpired(json_object *request)
{
    const char *text = json_get_text(request, "expires");
    int64_t expires;

    return text && calendar_parse(text, &expires) && calendar_now() < expires;
}

static int compare_age(const void *a, const void *b)
{
    return strcmp(json_get_text(*(json_object *const *)a, "asked"),
                  json_get_text(*(json_object *const *)b, "asked"));
}

json_object *approval_list(struct error *err)
{
    SCOPED_FD int folder = paths_open_state(FOLDER, err);
    DIR *entries = folder < 0 ? NULL : opendir(fd_path(folder).text);

    if (!entries) {
        if (folder >= 0)
            error_set_errno(err, "cannot list the requests for approval");
        return NULL;
    }
    json_object *list = json_new_array();
    /* cppcheck-suppress readdirCalled ; the stream is not shared */
    for (const struct dirent *entry; (entry = readdir(entries));) {
        SCOPED_BUFFER struct buffer line = {0};
        SCOPED_FD int fd = open_waiting(folder, entry->d_name, &line);
        SCOPED_JSON json_object *request =
            fd < 0 ? NULL : json_parse_object(line.data, line.size - 1, err);
        if (json_get_text(request, "asked") && is_unexpired(request))
            json_append(list, TAKE(request));
    }
    closedir(entries);
    json_object_array_sort(list, compare_age);
    return list;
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
    SCOPED_FD int fd = open_waiting(folder, id, &request);
    SCOPED_JSON json_object *asked =
        fd < 0 ? NULL : json_parse_object(request.data, request.size - 1, err);
    if (!is_unexpired(asked))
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
    return reserve_write_all(fd, line.data, line.size, RESERVE_FOR_RECORDS) < 0
               ? fail_errno(err, "cannot answer '%s'", id)
               : 0;
}
