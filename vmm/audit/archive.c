#include "vmm/audit/archive.h"

#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <libgen.h>
#include <stdio.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>
#include <zlib.h>

#include "vmm/base/fd.h"
#include "vmm/base/lock.h"
#include "vmm/base/memory.h"

#define END_DIGITS 12

struct archive_path archive_path(const char *log, uint64_t end, const char *suffix)
{
    struct archive_path path;

    snprintf(path.text, sizeof(path.text), "%s.%0*" PRIu64 "%s", log, END_DIGITS, end, suffix);
    return path;
}

/* Returns the sequence number in an archive's file name, or 0 if `name` is not an archive of this
 * log. */
static uint64_t parse_end(const char *name, const char *log_name)
{
    size_t length = strlen(log_name);

    if (strncmp(name, log_name, length) != 0 || name[length] != '.')
        return 0;
    const char *digits = name + length + 1;
    if (strspn(digits, "0123456789") != END_DIGITS ||
        (digits[END_DIGITS] && strcmp(digits + END_DIGITS, ".gz") != 0))
        return 0;
    return strtoull(digits, NULL, 10);
}

static void insert(struct archives *archives, uint64_t end)
{
    size_t position = archives->count;

    while (position > 0 && archives->ends[position - 1] > end)
        position--;
    if (position > 0 && archives->ends[position - 1] == end)
        return;
    uint64_t *ends = memory_resize(archives->ends, archives->count + 1, sizeof(end));
    memmove(&ends[position + 1], &ends[position], (archives->count++ - position) * sizeof(end));
    ends[position] = end;
    archives->ends = ends;
}

/* A crash during rotation can leave a second hard link to the live file. That is not an archive. It
 * is removed if the log is open for writing. */
static bool drop_if_live(DIR *folder, const char *name, int fd)
{
    struct stat live;
    struct stat named;

    if (fstat(fd, &live) < 0 || live.st_nlink < 2 || fstatat(dirfd(folder), name, &named, 0) < 0 ||
        named.st_ino != live.st_ino)
        return false;
    if ((fcntl(fd, F_GETFL) & O_ACCMODE) == O_RDWR)
        unlinkat(dirfd(folder), name, 0);
    return true;
}

int archives_list(struct archives *archives, const char *log, int fd, struct error *err)
{
    char copy[PATH_MAX];

    if (!realpath(log, archives->log))
        return fail_errno(err, "cannot find %s", log);
    memcpy(copy, archives->log, sizeof(copy));
    DIR *folder = opendir(dirname(copy));
    if (!folder)
        return fail_errno(err, "cannot list the folder of %s", log);
    const char *log_name = strrchr(archives->log, '/') + 1;
    /* cppcheck-suppress readdirCalled ; the stream is not shared */
    for (const struct dirent *entry; (entry = readdir(folder));) {
        uint64_t end = parse_end(entry->d_name, log_name);
        if (end > 0 && !drop_if_live(folder, entry->d_name, fd))
            insert(archives, end);
    }
    closedir(folder);
    return 0;
}

void archives_free(struct archives *archives)
{
    free(TAKE(archives->ends));
    archives->count = 0;
}

int archive_open(const char *log, uint64_t end, struct archive_path *path)
{
    *path = archive_path(log, end, "");
    int fd = open(path->text, O_RDONLY | O_CLOEXEC);
    if (fd >= 0 || errno != ENOENT)
        return fd;
    *path = archive_path(log, end, ".gz");
    return open(path->text, O_RDONLY | O_CLOEXEC);
}

void archive_discard(const char *path)
{
    const int cause = errno;

    unlink(path);
    errno = cause;
}

int archive_sync_folder(const char *path)
{
    char copy[PATH_MAX];
    SCOPED_FD int fd =
        realpath(path, copy) ? open(dirname(copy), O_RDONLY | O_DIRECTORY | O_CLOEXEC) : -1;

    /* Some file systems cannot sync a folder, and say so with EINVAL. */
    return fd < 0 || (fsync(fd) < 0 && errno != EINVAL) ? -1 : 0;
}

/* The copy keeps the original's mtime, which is that of its last record. Retention checks it. */
static int write_compressed(int from, int to)
{
    char chunk[16 * KIB];
    struct stat info;
    ssize_t count;

    if (fstat(from, &info) < 0 || ftruncate(to, 0) < 0)
        return -1;
    SCOPED_FD int copy = fcntl(to, F_DUPFD_CLOEXEC, 0);
    gzFile out = copy < 0 ? NULL : gzdopen(copy, "wb3");
    if (!out)
        return -1;
    copy = -1;
    do {
        count = fd_read_full(from, chunk, sizeof(chunk));
    } while (count > 0 && gzwrite(out, chunk, (unsigned)count) == count);
    if (gzclose(out) != Z_OK || count != 0)
        return -1;
    (void)!fchown(to, info.st_uid, info.st_gid);
    if (fchmod(to, info.st_mode & 0777) < 0 ||
        futimens(to, (struct timespec[]){info.st_atim, info.st_mtim}) < 0)
        return -1;
    return fsync(to);
}

int archive_compress(const char *log, uint64_t end, struct error *err)
{
    const struct archive_path plain = archive_path(log, end, "");
    const struct archive_path partial = archive_path(log, end, ".part");

    if (access(plain.text, F_OK) < 0)
        return 0;
    SCOPED_FD int to = open(partial.text, O_WRONLY | O_CREAT | O_NOFOLLOW | O_CLOEXEC, 0600);
    if (to < 0)
        return fail_errno(err, "cannot create %s", partial.text);
    if (lock_try(to, 0) < 0)
        return 0;
    /* Open it under the lock: it is gone if another process has just compressed it. */
    SCOPED_FD int from = open(plain.text, O_RDONLY | O_CLOEXEC);
    if (from >= 0 && write_compressed(from, to) == 0 &&
        rename(partial.text, archive_path(log, end, ".gz").text) == 0 &&
        archive_sync_folder(log) == 0 && unlink(plain.text) == 0)
        return 0;
    int status = errno == ENOENT ? 0 : fail_errno(err, "cannot compress %s", plain.text);
    archive_discard(partial.text);
    return status;
}

int archive_remove(const char *log, uint64_t end, struct error *err)
{
    static const char *const suffixes[] = {"", ".part", ".gz"};

    for (size_t i = 0; i < ARRAY_LEN(suffixes); i++) {
        const struct archive_path path = archive_path(log, end, suffixes[i]);
        if (unlink(path.text) < 0 && errno != ENOENT)
            return fail_errno(err, "cannot remove %s", path.text);
    }
    return 0;
}
