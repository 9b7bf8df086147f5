#include "vmm/image/pull_lock.h"

#include <errno.h>
#include <fcntl.h>
#include <poll.h>
#include <stdio.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "vmm/base/clock.h"
#include "vmm/base/fd.h"
#include "vmm/base/lock.h"
#include "vmm/base/paths.h"
#include "vmm/base/room.h"
#include "vmm/base/sha256.h"
#include "vmm/image/protocol.h"

/* poll() cannot wait for a file lock, so the lock is tried this often. */
#define RETRY_INTERVAL (20 * MILLISECOND)

struct shared_failure {
    char code[32];
    char message[ERROR_MESSAGE_MAX];
};

static int await_lock(int file, int cancel, struct error *err)
{
    while (lock_try(file, 0) < 0) {
        if (errno != EAGAIN && errno != EACCES)
            return fail_errno(err, "cannot lock the image store");
        if (fd_wait(cancel, POLLIN, clock_now() + RETRY_INTERVAL) == 0)
            return fail_pull_interrupted(err);
    }
    return 0;
}

static int check_for_failure(int file, struct error *err)
{
    struct shared_failure failure;

    if (fd_read_at(file, &failure, sizeof(failure), 0) < 0)
        return 0;
    failure.code[sizeof(failure.code) - 1] = failure.message[sizeof(failure.message) - 1] = '\0';
    image_error_adopt(err, failure.code, failure.message);
    return -1;
}

int pull_lock_take(struct pull_lock *lock, const char *image_name, int cancel, struct error *err)
{
    snprintf(lock->name, sizeof(lock->name), "pulling-%s",
             sha256_of(image_name, strlen(image_name)).hex);
    lock->folder = paths_open_state("images", err);
    while (lock->folder >= 0) {
        SCOPED_FD int file = openat(lock->folder, lock->name, O_RDWR | O_CREAT | O_CLOEXEC, 0600);
        struct stat info;

        if (file < 0)
            return fail_state_write(err, "cannot lock the image store");
        if (await_lock(file, cancel, err) < 0 || check_for_failure(file, err) < 0)
            return -1;
        if (fstat(file, &info) < 0)
            return fail_errno(err, "cannot lock the image store");
        if (info.st_nlink > 0) {
            lock->file = fd_take(&file);
            return 0;
        }
    }
    return -1;
}

void pull_lock_fail(struct pull_lock *lock, const struct error *failure)
{
    struct shared_failure shared = {0};

    snprintf(shared.code, sizeof(shared.code), "%s", error_code_name(failure->code));
    snprintf(shared.message, sizeof(shared.message), "%s", failure->message);
    /* If this cannot be written, each waiting caller tries the pull itself. */
    if (unlinkat(lock->folder, lock->name, 0) == 0)
        (void)!fd_write_at(lock->file, &shared, sizeof(shared), 0);
    fd_close(&lock->file);
}

void pull_lock_release(struct pull_lock *lock)
{
    if (lock->file >= 0)
        unlinkat(lock->folder, lock->name, 0);
    fd_close(&lock->file);
    fd_close(&lock->folder);
}
