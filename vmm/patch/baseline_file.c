/* A baseline as a series of copies, and its place in a sandbox's folder. */
#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <string.h>
#include <sys/file.h>
#include <unistd.h>

#include "vmm/base/fd.h"
#include "vmm/base/hex.h"
#include "vmm/base/room.h"
#include "vmm/patch/baseline.h"

#define BASELINE_DRAFT BASELINE_FILE ".new"
#define COPIES_MAX 1000000

void baseline_close(struct baseline *baseline)
{
    fd_close(&baseline->fd);
    baseline->size = 0;
}

static uint64_t size_of(const struct copy_header *header)
{
    return sizeof(*header) + header->content_size + header->index_size;
}

/* Appends each whole copy within `size` bytes to `copies`, and sets *end to where they end. */
static int scan(int fd, uint64_t size, struct buffer *copies, uint64_t *end, struct error *err)
{
    struct stored_copy copy;
    const struct copy_header *header = &copy.header;

    for (*end = 0; size - *end >= sizeof(*header); *end += size_of(header)) {
        copy.start = *end;
        if (fd_read_at(fd, &copy.header, sizeof(*header), copy.start) < 0)
            return fail_errno(err, "cannot read what was copied in");
        if (!memcmp(header, &(struct copy_header){0}, sizeof(*header)))
            break;
        if (memcmp(header->magic, BASELINE_MAGIC, sizeof(header->magic)) != 0 ||
            header->content_size > size || header->index_size > BASELINE_INDEX_MAX ||
            size_of(header) > size - *end || copies->size / sizeof(copy) >= COPIES_MAX)
            return fail_damaged_baseline(err);
        buffer_append(copies, &copy, sizeof(copy));
    }
    return 0;
}

/* Removes each copy that a later one in `copies`, or any in `newer`, replaces. */
static void drop_replaced(struct buffer *copies, const struct buffer *newer)
{
    SCOPED_JSON json_object *latest = json_new_object();
    struct stored_copy *list = (struct stored_copy *)copies->data;
    const size_t count = copies->size / sizeof(*list);
    char key[2 * SHA256_SIZE + 1];
    int64_t last;

    for (size_t i = 0; i < count + newer->size / sizeof(*list); i++) {
        const struct stored_copy *copy =
            i < count ? &list[i] : (const struct stored_copy *)newer->data + (i - count);
        hex_encode(key, copy->header.source, SHA256_SIZE);
        json_set_int(latest, key, (int64_t)i);
    }
    copies->size = 0;
    for (size_t i = 0; i < count; i++) {
        hex_encode(key, list[i].header.source, SHA256_SIZE);
        if (json_get_int(latest, key, (int64_t)i, (int64_t)i, &last)) {
            list[copies->size / sizeof(*list)] = list[i];
            copies->size += sizeof(*list);
        }
    }
}

int baseline_list(const struct baseline *baseline, struct buffer *copies, struct error *err)
{
    uint64_t end;

    if (scan(baseline->fd, baseline->size, copies, &end, err) < 0)
        return -1;
    drop_replaced(copies, &(struct buffer){0});
    return 0;
}

/* Opens the folder's file if there is one, and lists all its copies. */
static int open_file(struct baseline *baseline, int folder, int access, struct buffer *copies,
                     struct stat *info, struct error *err)
{
    *baseline = (struct baseline){.fd = openat(folder, BASELINE_FILE, access | O_CLOEXEC)};
    if (baseline->fd < 0 && errno == ENOENT)
        return 0;
    if (baseline->fd < 0 || fstat(baseline->fd, info) < 0)
        return fail_errno(err, "cannot open the record of what was copied in");
    return scan(baseline->fd, (uint64_t)info->st_size, copies, &baseline->size, err);
}

int baseline_open(struct baseline *baseline, int folder, struct error *err)
{
    SCOPED_BUFFER struct buffer copies = {0};
    struct stat info;

    return open_file(baseline, folder, O_RDONLY, &copies, &info, err);
}

/* These functions fail with errno. */

static int append_bytes(struct baseline *to, int from, uint64_t start, uint64_t size)
{
    char chunk[256 * KIB];

    for (uint64_t part; size > 0; size -= part, start += part, to->size += part) {
        part = MIN(size, sizeof(chunk));
        if (fd_read_at(from, chunk, part, start) < 0 ||
            room_write_at(to->fd, chunk, part, to->size, to->size) < 0)
            return -1;
    }
    return 0;
}

/* The first header goes last, so the copies appear together, and only once they are on the disk. */
static int append_in_place(struct baseline *to, const struct baseline *added)
{
    const uint64_t start = to->size;
    struct copy_header header;

    to->size += sizeof(header);
    if (ftruncate(to->fd, (off_t)start) < 0 ||
        append_bytes(to, added->fd, sizeof(header), added->size - sizeof(header)) < 0 ||
        fdatasync(to->fd) < 0 || fd_read_at(added->fd, &header, sizeof(header), 0) < 0 ||
        fd_write_at(to->fd, &header, sizeof(header), start) < 0)
        return -1;
    return fdatasync(to->fd);
}

static int write_afresh(int folder, int old, const struct buffer *kept,
                        const struct baseline *added)
{
    SCOPED_BASELINE struct baseline draft = {
        .fd = openat(folder, BASELINE_DRAFT, O_WRONLY | O_CREAT | O_TRUNC | O_CLOEXEC, 0600)};
    const struct stored_copy *copies = (const struct stored_copy *)kept->data;
    int status = draft.fd < 0 ? -1 : 0;

    for (size_t i = 0; status == 0 && i < kept->size / sizeof(*copies); i++)
        status = append_bytes(&draft, old, copies[i].start, size_of(&copies[i].header));
    if (status == 0 && append_bytes(&draft, added->fd, 0, added->size) == 0 &&
        fsync(draft.fd) == 0 && renameat(folder, BASELINE_DRAFT, folder, BASELINE_FILE) == 0)
        return fsync(folder);
    const int cause = errno;
    unlinkat(folder, BASELINE_DRAFT, 0);
    errno = cause;
    return -1;
}

int baseline_save(const struct baseline *added, int folder, struct error *err)
{
    SCOPED_FD int locked = openat(folder, ".", O_RDONLY | O_DIRECTORY | O_CLOEXEC);
    SCOPED_BASELINE struct baseline old = BASELINE_NONE;
    SCOPED_BUFFER struct buffer kept = {0};
    SCOPED_BUFFER struct buffer newer = {0};
    struct stat info = {0};
    uint64_t kept_size = 0;

    if (added->size == 0)
        return 0;
    if (locked < 0 || flock(locked, LOCK_EX) < 0)
        return fail_errno(err, "cannot lock the sandbox's folder");
    if (open_file(&old, folder, O_RDWR, &kept, &info, err) < 0 ||
        baseline_list(added, &newer, err) < 0)
        return -1;
    drop_replaced(&kept, &newer);
    for (size_t at = 0; at < kept.size; at += sizeof(struct stored_copy))
        kept_size += size_of(&((const struct stored_copy *)(kept.data + at))->header);
    /* Start afresh if a snapshot or a fork shares the file, or if most of it has been replaced. */
    const bool in_place = info.st_nlink == 1 && kept_size > old.size / 2;
    if ((in_place ? append_in_place(&old, added) : write_afresh(locked, old.fd, &kept, added)) < 0)
        return fail_state_write(err, "cannot keep a record of what was copied in");
    return 0;
}
