#include "vmm/engine/libvirt/folder.h"

#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <fnmatch.h>
#include <stdio.h>
#include <string.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

#include "vmm/base/fd.h"
#include "vmm/base/memory.h"
#include "vmm/base/pathname.h"
#include "vmm/base/random.h"

/* The longest parent path that leaves room for the folder's name, with the longest process id. */
#define PARENT_MAX (FOLDER_PATH_MAX - sizeof("/" FOLDER_PREFIX "4194304-0123456789ab"))
#define DIGITS 12
#define ATTEMPTS 8

const char *folder_parent(void)
{
    const char *named = getenv("MAYFLY_LIBVIRT_DIR");

    return named && *named ? named : "/tmp";
}

int folder_name(char path[FOLDER_PATH_MAX], struct error *err)
{
    const char *parent = folder_parent();
    char unique[DIGITS + 1];
    struct stat info;

    if (*parent != '/' || strlen(parent) > PARENT_MAX)
        return fail(err, ERROR_BAD_USAGE,
                    "MAYFLY_LIBVIRT_DIR must be an absolute path of at most %zu bytes", PARENT_MAX);
    if (stat(parent, &info) < 0)
        return fail_errno(err, "cannot use %s (MAYFLY_LIBVIRT_DIR names another place)", parent);
    if ((info.st_uid != 0 && info.st_uid != geteuid()) ||
        (info.st_mode & (S_IWGRP | S_IWOTH) && !(info.st_mode & S_ISVTX)))
        return fail(err, ERROR_HOST_ERROR,
                    "another user could replace a folder in %s: set MAYFLY_LIBVIRT_DIR", parent);
    random_hex(unique, DIGITS);
    snprintf(path, FOLDER_PATH_MAX, "%s/" FOLDER_PREFIX "%d-%s", parent, getpid(), unique);
    return 0;
}

struct folder_uuid folder_uuid(const char *path)
{
    struct folder_uuid uuid;

    /* It starts with "mayfly" in ASCII, so no other domain is ever taken for one of these. */
    snprintf(uuid.text, sizeof(uuid.text), "6d617966-6c79-4000-8000-%.12s",
             path + strlen(path) - MIN(strlen(path), DIGITS));
    return uuid;
}

static int open_own(const char *path)
{
    SCOPED_FD int fd = open(path, O_RDONLY | O_DIRECTORY | O_NOFOLLOW | O_CLOEXEC);
    struct stat info;

    return fd < 0 || fstat(fd, &info) < 0 || info.st_uid != geteuid() ? -1 : fd_take(&fd);
}

/* The folder may have been removed, and made again, while this waited for the lock. */
static bool lock_folder(int folder, const char *path, int flags)
{
    struct stat held;
    struct stat named;

    return folder >= 0 && flock(folder, LOCK_EX | flags) == 0 && fstat(folder, &held) == 0 &&
           lstat(path, &named) == 0 && held.st_ino == named.st_ino;
}

static bool unlink_contents(const char *path)
{
    SCOPED_FD int folder = open_own(path);

    if (folder < 0)
        return false;
    unlinkat(folder, FOLDER_SOCKET, 0);
    unlinkat(folder, FOLDER_KERNEL, 0);
    unlinkat(folder, FOLDER_INITRAMFS, 0);
    return true;
}

void folder_empty(const char *path)
{
    unlink_contents(path);
}

void folder_remove(const char *path)
{
    if (unlink_contents(path))
        rmdir(path);
}

void folder_sweep(const char *path, bool (*end_domain)(const char *folder, void *context),
                  void *context)
{
    SCOPED_FREE char *parent = text_copy_n(path, (size_t)(pathname_last(path) - path));
    DIR *listing = opendir(parent);
    char found[FOLDER_PATH_MAX];

    if (!listing)
        return;
    /* cppcheck-suppress readdirCalled ; the stream is not shared */
    for (const struct dirent *entry; (entry = readdir(listing));) {
        if (fnmatch(FOLDER_PREFIX "*-????????????", entry->d_name, 0) != 0 ||
            snprintf(found, sizeof(found), "%s%s", parent, entry->d_name) >= FOLDER_PATH_MAX)
            continue;
        SCOPED_FD int folder = open_own(found);
        if (lock_folder(folder, found, LOCK_NB) && end_domain(found, context))
            folder_remove(found);
    }
    closedir(listing);
}

int folder_make(const char *path, struct error *err)
{
    /* Until the folder is locked, another helper may remove it as abandoned. */
    for (int i = 0; i < ATTEMPTS && mkdir(path, 0700) == 0; i++) {
        SCOPED_FD int folder = open_own(path);

        if (lock_folder(folder, path, 0))
            return fchmod(folder, 0711) < 0 ? fail_errno(err, "cannot open up %s", path)
                                            : fd_take(&folder);
    }
    return fail_errno(err, "cannot make %s (MAYFLY_LIBVIRT_DIR names another place)", path);
}
