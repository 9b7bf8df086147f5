/*
 * Landlock's rules are fixed when the server is confined, but a reload may name any file. So a file
 * call that Landlock refuses is passed to the spawner, which makes it if the file is granted.
 *
 * The linker puts each __wrap_NAME here in the place of NAME, in mayfly-serve only (see rules.mk).
 * The code that the server shares with other programs therefore needs no other calls.
 */
#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <stdarg.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

#include "vmm/base/fd.h"
#include "vmm/base/memory.h"
#include "vmm/base/pathname.h"
#include "vmm/base/spawner.h"
#include "vmm/server/wrap.h"

/* Landlock refuses a link or a rename between folders with EXDEV. */
static bool was_refused(int status)
{
    return status < 0 && (errno == EACCES || errno == EXDEV) && spawner_is_attached();
}

static bool resolve_at(int folder, const char *name, char path[PATH_MAX])
{
    char joined[PATH_MAX + sizeof(struct fd_path)];

    if (folder == AT_FDCWD || *name == '/')
        return pathname_resolve(name, path);
    snprintf(joined, sizeof(joined), "%s/%s", fd_path(folder).text, name);
    return pathname_resolve(joined, path);
}

/* `other` may be NULL. Returns the reply's descriptor, or else 0, or -1 with errno. */
static int ask(enum spawner_op op, int flags, int folder, const char *name, int other_folder,
               const char *other)
{
    char paths[2][PATH_MAX] = {"", ""};
    struct spawner_call call = SPAWNER_CALL(op, {paths[0], paths[1]}, (uint32_t)flags);
    struct error ignored;

    if (!resolve_at(folder, name, paths[0]) ||
        (other && !resolve_at(other_folder, other, paths[1])) || spawner_call(&call, &ignored) < 0)
        return -1;
    return MAX(call.fd, 0);
}

#define MODE_AFTER(flags)                                                                          \
    __extension__({                                                                                \
        va_list args;                                                                              \
        va_start(args, flags);                                                                     \
        const mode_t mode_ = __OPEN_NEEDS_MODE(flags) ? va_arg(args, mode_t) : 0;                  \
        va_end(args);                                                                              \
        mode_;                                                                                     \
    })

WRAP(int, openat, int folder, const char *name, int flags, ...)
{
    const int fd = __real_openat(folder, name, flags, MODE_AFTER(flags));

    return was_refused(fd) ? ask(SPAWNER_OPEN, flags, folder, name, -1, NULL) : fd;
}

WRAP(int, open, const char *path, int flags, ...)
{
    return __wrap_openat(AT_FDCWD, path, flags, MODE_AFTER(flags));
}

/* _FORTIFY_SOURCE turns some calls with no mode into these two. */
WRAP(int, __openat_2, int folder, const char *name, int flags)
{
    return __wrap_openat(folder, name, flags, 0);
}

WRAP(int, __open_2, const char *path, int flags)
{
    return __wrap_openat(AT_FDCWD, path, flags, 0);
}

WRAP(DIR *, opendir, const char *path)
{
    SCOPED_FD int fd = __wrap_openat(AT_FDCWD, path, O_RDONLY | O_DIRECTORY | O_CLOEXEC);
    DIR *listing = fd < 0 ? NULL : fdopendir(fd);

    if (listing)
        fd_take(&fd);
    return listing;
}

/* libc's own opens the folder by a call that cannot be wrapped. */
WRAP(int, scandirat, int folder, const char *name, struct dirent ***entries,
     int (*keep)(const struct dirent *),
     int (*order)(const struct dirent **, const struct dirent **))
{
    char path[PATH_MAX];
    const int status = __real_scandirat(folder, name, entries, keep, order);
    DIR *listing =
        was_refused(status) && resolve_at(folder, name, path) ? __wrap_opendir(path) : NULL;
    size_t count = 0;

    if (!listing)
        return status;
    *entries = NULL;
    /* cppcheck-suppress readdirCalled ; the stream is not shared */
    for (const struct dirent *entry; (entry = readdir(listing));) {
        if (!keep(entry))
            continue;
        *entries = memory_resize(*entries, count + 1, sizeof(struct dirent *));
        (*entries)[count++] = memcpy(memory_new(1, entry->d_reclen), entry, entry->d_reclen);
    }
    closedir(listing);
    if (count > 0)
        qsort(*entries, count, sizeof(struct dirent *), (__compar_fn_t)order);
    return (int)count;
}

WRAP(int, linkat, int from_folder, const char *from, int to_folder, const char *to, int flags)
{
    const int status = __real_linkat(from_folder, from, to_folder, to, flags);

    /* EPERM is for another user's file, which root could link before it was confined. */
    if (status < 0 && errno == EPERM)
        errno = EACCES;
    return was_refused(status) ? ask(SPAWNER_LINK, 0, from_folder, from, to_folder, to) : status;
}

WRAP(int, link, const char *from, const char *to)
{
    return __wrap_linkat(AT_FDCWD, from, AT_FDCWD, to, 0);
}

WRAP(int, rename, const char *from, const char *to)
{
    const int status = __real_rename(from, to);

    return was_refused(status) ? ask(SPAWNER_RENAME, 0, AT_FDCWD, from, AT_FDCWD, to) : status;
}

WRAP(int, unlinkat, int folder, const char *name, int flags)
{
    const int status = __real_unlinkat(folder, name, flags);

    return was_refused(status) ? ask(SPAWNER_UNLINK, 0, folder, name, -1, NULL) : status;
}

WRAP(int, unlink, const char *path)
{
    return __wrap_unlinkat(AT_FDCWD, path, 0);
}
