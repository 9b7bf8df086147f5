#include "vmm/sandbox/hashed_copy.h"

#include <errno.h>
#include <string.h>

#include "vmm/base/fd.h"
#include "vmm/base/memory.h"
#include "vmm/base/room.h"
#include "vmm/image/reference.h"

/* Returns less than `size` only if `from` has ended. */
static ssize_t read_part(const struct hashed_copy *copy, char *data, size_t size, uint64_t done)
{
    if (!copy->from_start)
        return fd_read_full(copy->from, data, size);
    if (fd_read_at(copy->from, data, size, done) < 0)
        return errno == ENODATA ? 0 : -1;
    return (ssize_t)size;
}

/* `data` is the bytes from `start` on. Ranges before *next ended before that. */
static void apply_mask(const struct hashed_copy *copy, size_t *next, char *data, uint64_t start,
                       size_t size)
{
    for (; *next < copy->mask_count && copy->mask[*next].offset < start + size; ++*next) {
        const struct mask_range *range = &copy->mask[*next];
        const uint64_t from = MAX(range->offset, start);
        const uint64_t end = range->offset + range->size;

        memset(data + (from - start), 0, MIN(end, start + size) - from);
        if (end > start + size)
            return;
    }
}

int hashed_copy(struct hashed_copy *copy, uint64_t size, struct error *err)
{
    SCOPED_FREE char *data = memory_resize(NULL, MIN(size, ROOM_STEP), 1);
    struct sha256 hash;
    size_t next_range = 0;

    sha256_begin(&hash);
    for (uint64_t done = 0; done < size;) {
        const size_t part = (size_t)MIN(size - done, ROOM_STEP);
        const ssize_t got = read_part(copy, data, part, done);

        if (got < 0)
            return fail_errno(err, "cannot read %s", copy->from_name);
        if ((size_t)got < part)
            return fail(err, ERROR_BAD_SNAPSHOT, "%s is cut short", copy->from_name);
        apply_mask(copy, &next_range, data, done, part);
        if (copy->to >= 0 && ((copy->needs_room && room_check(copy->to, done, part) < 0) ||
                              fd_write_all(copy->to, data, part) < 0))
            return copy->needs_room ? fail_state_write(err, "cannot store the snapshot")
                                    : fail_errno(err, "cannot write %s", copy->to_name);
        sha256_add(&hash, data, part);
        done += part;
    }
    copy->digest = sha256_end(&hash);
    return 0;
}

bool hashed_copy_has_digest(const struct hashed_copy *copy, const char *digest)
{
    const char *hex = image_digest_hex(digest);

    return hex && !strcmp(hex, copy->digest.hex);
}
