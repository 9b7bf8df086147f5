#include "vmm/copy/copy_path.h"

#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <stdio.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include "vmm/base/fd.h"
#include "vmm/base/memory.h"
#include "vmm/protocol/tree_writer.h"

void copy_path_close(struct copy_path *copy_path)
{
    free(copy_path->host);
    free(copy_path->guest);
    free(copy_path->rest);
    fd_close(&copy_path->fd);
    *copy_path = COPY_PATH_NONE;
}

bool copy_path_is_folder(const struct copy_path *input)
{
    struct stat info;

    if (input->inline_file.is_set)
        return S_ISDIR(input->inline_file.mode);
    return fstat(input->fd, &info) == 0 && S_ISDIR(info.st_mode);
}

bool copy_path_holds_file(const struct copy_path *output)
{
    struct stat info;

    return output->rest && fstatat(output->fd, output->rest, &info, AT_SYMLINK_NOFOLLOW) == 0 &&
           S_ISREG(info.st_mode);
}

static int fail_path(struct error *err)
{
    return fail(err, ERROR_BAD_PATH, "%s", strerror(errno));
}

static int set_names(struct copy_path *copy_path, const char *host, const char *guest,
                     struct error *err)
{
    *copy_path = COPY_PATH_NONE;
    if (!*host || !*guest)
        return fail(err, ERROR_BAD_PATH, "a path is empty");
    errno = ENAMETOOLONG;
    if (strlen(host) >= PATH_MAX || strlen(guest) >= PATH_MAX)
        return fail_path(err);
    copy_path->host = text_copy(host);
    copy_path->guest = text_copy(guest);
    return 0;
}

int copy_path_inline(struct copy_path *copy_path, const char *guest, struct inline_file inline_file,
                     struct error *err)
{
    if (set_names(copy_path, guest, guest, err) < 0) {
        copy_path_close(copy_path);
        return -1;
    }
    copy_path->inline_file = inline_file;
    copy_path->inline_file.is_set = true;
    return 0;
}

static int read_pipe(int pipe, struct error *err)
{
    SCOPED_FD int file = memfd_create("input", MFD_CLOEXEC);
    char chunk[64 * KIB];

    if (file < 0 || fchmod(file, 0644) < 0)
        return fail_errno(err, "cannot hold it in memory");
    for (uint64_t total = 0; total <= COPY_PIPE_MAX; total += sizeof(chunk)) {
        ssize_t count = fd_read_full(pipe, chunk, sizeof(chunk));
        if (count < 0 || fd_write_all(file, chunk, (size_t)count) < 0)
            return fail_path(err);
        if ((size_t)count < sizeof(chunk))
            return fd_take(&file);
    }
    return fail(err, ERROR_TOO_LARGE, "it is a pipe with over 1G to read: save it to a file first");
}

/* Opening a device can have side effects, so the file's type is checked first, through O_PATH. */
static int open_readable(const char *host, bool pipes, struct error *err)
{
    SCOPED_FD int found = open(host, O_PATH | O_CLOEXEC);
    struct stat info;

    if (found < 0 || fstat(found, &info) < 0)
        return fail_path(err);
    if (!S_ISREG(info.st_mode) && !S_ISDIR(info.st_mode) && !S_ISFIFO(info.st_mode))
        return fail(err, ERROR_BAD_PATH, "it is not a file, a folder or a pipe");
    if (S_ISFIFO(info.st_mode) && !pipes)
        return fail(err, ERROR_BAD_PATH,
                    "it is a pipe, and a policy grants only files and folders");
    struct fd_path self = fd_path(found);
    SCOPED_FD int fd = open(self.text, O_RDONLY | O_CLOEXEC);
    if (fd < 0)
        return fail_path(err);
    return S_ISFIFO(info.st_mode) ? read_pipe(fd, err) : fd_take(&fd);
}

static int open_input(struct copy_path *copy_path, const char *host, const char *guest, bool pipes,
                      struct error *err)
{
    if (set_names(copy_path, host, guest, err) == 0)
        copy_path->fd = open_readable(host, pipes, err);
    if (copy_path->fd >= 0)
        return 0;
    copy_path_close(copy_path);
    return fail_within(err, "cannot copy in %s", host);
}

int copy_path_open_input(struct copy_path *copy_path, const char *host, const char *guest,
                         struct error *err)
{
    return open_input(copy_path, host, guest, true, err);
}

int copy_path_open_stored_input(struct copy_path *copy_path, const char *host, const char *guest,
                                struct error *err)
{
    return open_input(copy_path, host, guest, false, err);
}

int copy_path_open_stored_file(struct copy_path *copy_path, const char *host, struct error *err)
{
    *copy_path = COPY_PATH_NONE;
    copy_path->fd = open_readable(host, false, err);
    return copy_path->fd < 0 ? fail_within(err, "cannot read %s", host) : 0;
}

/* Drops empty parts and "." parts, so that the last part is the destination's name. */
static void normalise(const char *path, char normalised[PATH_MAX])
{
    char *end = normalised + (*path == '/');
    const char *first = end;

    *normalised = '/';
    for (size_t length; *path; path += length + (path[length] == '/')) {
        length = strcspn(path, "/");
        if (length == 0 || (length == 1 && *path == '.'))
            continue;
        if (end > first)
            *end++ = '/';
        end = mempcpy(end, path, length);
    }
    if (end == normalised)
        *end++ = '.';
    *end = '\0';
}

/* Opens the longest leading part of `path` that exists, short of the whole, and sets *rest. */
static int open_ancestor(const char *path, const char **rest)
{
    for (size_t length = strlen(path);;) {
        const char *slash = memrchr(path, '/', length);
        char folder[PATH_MAX] = ".";

        *rest = slash ? slash + 1 : path;
        length = (size_t)(*rest - path);
        if (slash)
            snprintf(folder, sizeof(folder), "%.*s", (int)length--, path);
        int fd = open(folder, O_PATH | O_DIRECTORY | O_CLOEXEC);
        if (fd >= 0 || errno != ENOENT || !slash)
            return fd;
    }
}

static bool has_part(const char *path, const char *part)
{
    for (size_t length; *path; path += length + (path[length] == '/')) {
        length = strcspn(path, "/");
        if (length == strlen(part) && !strncasecmp(path, part, length))
            return true;
    }
    return false;
}

static int fail_git(struct error *err)
{
    return fail(err, ERROR_BAD_PATH, "nothing is written into an existing .git");
}

/* Whether the folder at `real`, a path without links, is in a repository's own data. */
static bool is_within_git(char *real)
{
    if (has_part(real, ".git"))
        return true;
    for (char *slash; (slash = strrchr(real, '/')); *slash = '\0') {
        if (tree_is_git_data(AT_FDCWD, real))
            return true;
    }
    return false;
}

/* Checks what is at the destination now. If it is a folder, `copy_path->fd` becomes that folder and
 * *rest becomes ".". */
static int check_destination(struct copy_path *copy_path, const char **rest, bool overwrite,
                             struct error *err)
{
    SCOPED_FD int found = openat(copy_path->fd, *rest, O_PATH | O_NOFOLLOW | O_CLOEXEC);
    struct stat info;

    if (found < 0 && errno == ENOENT && !has_part(*rest, ".."))
        return 0;
    if (found < 0 || fstat(found, &info) < 0)
        return fail_path(err);
    if (S_ISLNK(info.st_mode))
        return fail(err, ERROR_BAD_PATH, "it is a symbolic link: name the place that it leads to");
    if (tree_is_git_data(copy_path->fd, *rest))
        return fail_git(err);
    if (S_ISREG(info.st_mode))
        return 0;
    if (!S_ISDIR(info.st_mode))
        return fail(err, ERROR_BAD_PATH, "it is neither a file nor a folder");
    if (!overwrite && !tree_is_empty(found))
        return fail(err, ERROR_BAD_PATH, "the folder is not empty: --overwrite allows that");
    fd_close(&copy_path->fd);
    copy_path->fd = fd_take(&found);
    *rest = ".";
    return 0;
}

static int open_destination(struct copy_path *copy_path, bool overwrite, struct error *err)
{
    char path[PATH_MAX] = "";
    char real[PATH_MAX] = "";
    const char *rest;

    normalise(copy_path->host, path);
    copy_path->fd = open_ancestor(path, &rest);
    if (copy_path->fd < 0)
        return fail_path(err);
    rest = *rest ? rest : ".";
    if (check_destination(copy_path, &rest, overwrite, err) < 0)
        return -1;

    struct fd_path self = fd_path(copy_path->fd);
    if (readlink(self.text, real, sizeof(real) - 1) < 0 || access(self.text, W_OK | X_OK) < 0)
        return fail_path(err);
    if (is_within_git(real))
        return fail_git(err);
    copy_path->overwrite = overwrite;
    copy_path->rest = text_copy(rest);
    return 0;
}

int copy_path_open_output(struct copy_path *copy_path, const char *host, const char *guest,
                          bool overwrite, struct error *err)
{
    if (set_names(copy_path, host, guest, err) == 0 &&
        open_destination(copy_path, overwrite, err) == 0)
        return 0;
    copy_path_close(copy_path);
    return fail_within(err, "cannot copy out to %s", host);
}
