#include "vmm/engine/template_lock.h"

#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <stdio.h>
#include <string.h>
#include <sys/file.h>
#include <unistd.h>

#include "vmm/base/clock.h"
#include "vmm/base/fd.h"
#include "vmm/base/lock.h"

#define KEY_DIGITS 15
#define PAUSE_MICROSECONDS 5000
/* How long a failed builder waits for the others to read its error. One that misses it builds. */
#define SHARE_TIME_LIMIT (2 * SECOND)

struct lock_names {
    uint64_t builder;           /* the byte that the builder locks */
    uint64_t waiters;           /* the byte that every waiter locks */
    char failure[NAME_MAX + 1]; /* a file with a struct error, while a failure is being shared */
};

/* `end` is where a template's name ends. */
static uint64_t builder_byte(const char *end)
{
    return 2 * strtoull(end - KEY_DIGITS, NULL, 16);
}

static struct lock_names names_for(const char *name)
{
    const uint64_t byte = builder_byte(name + strlen(name));
    struct lock_names names = {.builder = byte, .waiters = byte + 1};

    snprintf(names.failure, sizeof(names.failure), "%s.failed", name);
    return names;
}

static void remove_leftovers(int folder)
{
    DIR *listing = opendir(fd_path(folder).text);

    if (!listing)
        return;
    /* cppcheck-suppress readdirCalled ; the stream is not shared */
    for (const struct dirent *entry; (entry = readdir(listing));) {
        const char *dot = strchr(entry->d_name, '.');

        if (dot && dot - entry->d_name >= KEY_DIGITS && !lock_is_held(folder, builder_byte(dot)))
            unlinkat(folder, entry->d_name, 0);
    }
    closedir(listing);
}

/* Returns 1 if it took the lock. A folder supports only shared byte-range locks, so the test and
 * the lock are done under an flock to make this one exclusive. */
static int try_to_lock(int folder, const struct lock_names *names)
{
    if (TEMP_FAILURE_RETRY(flock(folder, LOCK_EX)) < 0)
        return -1;
    const bool is_free = !lock_is_held(folder, names->builder);
    if (is_free) {
        remove_leftovers(folder);
        lock_release(folder, names->waiters);
    }
    if ((is_free && lock_try(folder, names->builder) < 0) || flock(folder, LOCK_UN) < 0)
        return -1;
    return is_free;
}

static bool read_failure(int folder, const struct lock_names *names, struct error *err)
{
    SCOPED_FD int file = openat(folder, names->failure, O_RDONLY | O_NOFOLLOW | O_CLOEXEC);
    struct error failure;

    if (file < 0 || fd_read_at(file, &failure, sizeof(failure), 0) < 0 ||
        failure.code == ERROR_NONE || failure.code >= ERROR_CODE_COUNT)
        return false;
    error_set(err, failure.code, "%.*s", ERROR_MESSAGE_MAX - 1, failure.message);
    return true;
}

int template_lock(int folder, const char *name, struct error *err)
{
    const struct lock_names names = names_for(name);
    bool is_waiter = false;
    int status;

    while ((status = try_to_lock(folder, &names)) == 0) {
        /* A failure that was there when this caller arrived is not its own. */
        if (!read_failure(folder, &names, err))
            is_waiter = lock_try(folder, names.waiters) == 0;
        else if (is_waiter)
            return -1;
        usleep(PAUSE_MICROSECONDS);
    }
    return status < 0 ? fail_errno(err, "cannot lock the templates") : 0;
}

void template_share_failure(int folder, const char *name, const struct error *failure)
{
    const struct lock_names names = names_for(name);
    const int64_t deadline = clock_now() + SHARE_TIME_LIMIT;
    struct error copy = {.code = failure->code};

    if (!lock_is_held(folder, names.waiters))
        return;
    SCOPED_FD int file =
        openat(folder, names.failure, O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0400);
    snprintf(copy.message, sizeof(copy.message), "%s", failure->message);
    const bool written = file >= 0 && fd_write_all(file, &copy, sizeof(copy)) == 0;
    while (written && lock_is_held(folder, names.waiters) && clock_now() < deadline)
        usleep(PAUSE_MICROSECONDS);
    unlinkat(folder, names.failure, 0);
}
