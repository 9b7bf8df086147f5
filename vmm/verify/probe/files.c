/* The probe's file requests: ordinary reads and writes, as any command might make. */
#include <errno.h>
#include <fcntl.h>
#include <libgen.h>
#include <linux/fiemap.h>
#include <linux/fs.h>
#include <string.h>
#include <sys/ioctl.h>
#include <sys/stat.h>
#include <unistd.h>

#include "vmm/base/fd.h"
#include "vmm/base/memory.h"
#include "vmm/base/sha256.h"
#include "vmm/verify/probe/requests.h"
#include "vmm/verify/token.h"

/* The token follows this much filler, so that the next sandbox's first files do not overwrite
 * it. */
#define PLANTED_SIZE (1 * MIB)
#define BLOCK 4096

static json_object *read_one(const char *path)
{
    struct stat info;
    struct sha256 hash;
    char chunk[64 * KIB];
    ssize_t count;

    if (stat(path, &info) < 0)
        return probe_outcome(false);
    errno = EINVAL;
    SCOPED_FD int fd = S_ISREG(info.st_mode) ? open(path, O_RDONLY | O_CLOEXEC) : -1;
    if (fd < 0)
        return probe_outcome(false);
    sha256_begin(&hash);
    while ((count = read(fd, chunk, sizeof(chunk))) > 0)
        sha256_add(&hash, chunk, (size_t)count);
    json_object *outcome = probe_outcome(count == 0);
    json_set_text(outcome, "sha256", sha256_end(&hash).hex);
    return outcome;
}

json_object *probe_request_read(json_object *paths)
{
    json_object *outcomes = json_new_array();

    for (size_t i = 0; i < json_object_array_length(paths); i++)
        json_append(outcomes, read_one(json_text(json_object_array_get_idx(paths, i))));
    return outcomes;
}

static int write_file(const char *path, const char *text)
{
    SCOPED_FD int fd = open(path, O_WRONLY | O_CREAT | O_TRUNC | O_CLOEXEC, 0644);

    return fd < 0 || fd_write_all(fd, text, strlen(text)) < 0 ? -1 : fd_take(&fd);
}

json_object *probe_request_copy(json_object *paths)
{
    char text[BLOCK];

    if (fd_read_text(AT_FDCWD, json_text(json_object_array_get_idx(paths, 0)), text, sizeof(text)) <
        0)
        return probe_outcome(false);
    SCOPED_FD int fd = write_file(json_text(json_object_array_get_idx(paths, 1)), text);
    return probe_outcome(fd >= 0);
}

json_object *probe_request_link(json_object *links)
{
    json_object_object_foreach (links, path, target) {
        SCOPED_FREE char *copy = text_copy(path);
        if ((mkdir(dirname(copy), 0755) < 0 && errno != EEXIST) ||
            symlink(json_text(target), path) < 0)
            return probe_outcome(false);
    }
    return probe_outcome(true);
}

json_object *probe_request_store(json_object *argument)
{
    const char *path = json_text(json_object_array_get_idx(argument, 0));
    SCOPED_FREE char *copy = text_copy(path);

    mkdir(dirname(copy), 0755);
    SCOPED_FD int fd = write_file(path, json_text(json_object_array_get_idx(argument, 1)));
    return probe_outcome(fd >= 0 && fsync(fd) == 0);
}

/* Writes to /dev/shm, because on the disk it might overwrite what an earlier sandbox left. */
json_object *probe_request_note(json_object *token)
{
    SCOPED_FD int fd = write_file("/dev/shm/mayfly-verify-control", json_text(token));

    return probe_outcome(fd >= 0);
}

json_object *probe_request_rewrite(json_object *path)
{
    SCOPED_FD int fd = open(json_text(path), O_RDWR | O_CLOEXEC);
    char block[BLOCK];

    return probe_outcome(fd >= 0 && fd_read_at(fd, block, sizeof(block), 0) == 0 &&
                         fd_write_at(fd, block, sizeof(block), 0) == 0 && fsync(fd) == 0);
}

/* Puts the token in a file's last block, and returns where that is on the disk. */
static int64_t plant_on_disk(const char *token)
{
    static const char filler[PLANTED_SIZE];
    SCOPED_FD int fd = write_file(PLANTED_FILE, "");
    union {
        struct fiemap map;
        char room[sizeof(struct fiemap) + sizeof(struct fiemap_extent)];
    } asked = {.map = {PLANTED_SIZE, BLOCK, FIEMAP_FLAG_SYNC, .fm_extent_count = 1}};
    const struct fiemap_extent *extent = asked.map.fm_extents;

    if (fd < 0 || fd_write_all(fd, filler, sizeof(filler)) < 0 ||
        fd_write_all(fd, token, strlen(token)) < 0 || ioctl(fd, FS_IOC_FIEMAP, &asked) < 0 ||
        asked.map.fm_mapped_extents != 1)
        return -1;
    return (int64_t)(extent->fe_physical + PLANTED_SIZE - extent->fe_logical);
}

json_object *probe_request_plant(json_object *token)
{
    static const char *const paths[] = {"/tmp/mayfly-verify", "/dev/shm/mayfly-verify",
                                        "/etc/mayfly-verify", "/mayfly-verify-note"};
    json_object *planted = json_new_object();

    for (size_t i = 0; i < ARRAY_LEN(paths); i++) {
        SCOPED_FD int fd = write_file(paths[i], json_text(token));
        (void)fd;
    }
    json_set_int(planted, "disk_offset", plant_on_disk(json_text(token)));
    int port = 0;
    json_set_int(planted, "port", probe_listen(&port) < 0 ? -1 : port);
    return planted;
}
