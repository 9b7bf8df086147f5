#include "vmm/base/pax.h"

#include <errno.h>
#include <inttypes.h>
#include <stdio.h>
#include <string.h>
#include <sys/sysmacros.h>
#include <tar.h>
#include <unistd.h>

#include "vmm/base/fd.h"

#define BLOCK 512
#define EXTENDED_TYPE 'x'
#define CHUNK (64 * KIB)
/* Readers bound a header's size. Holes after this many data extents are sent as zeros. */
#define EXTENTS_MAX 10000

struct header {
    char name[100], mode[8], uid[8], gid[8], size[12], mtime[12], checksum[8];
    char type, target[100], magic[6], version[2], user[32], group[32], major[8], minor[8];
    char prefix[155], padding[12];
};
_Static_assert(sizeof(struct header) == BLOCK, "a header is one block");

static const char zeros[2 * BLOCK];

/* "LENGTH KEY=VALUE\n", where LENGTH counts its own digits. */
static void add_record(struct buffer *out, const char *prefix, const char *key, const void *value,
                       size_t size)
{
    size_t rest = strlen(prefix) + strlen(key) + size + 3;
    size_t length = rest + (size_t)snprintf(NULL, 0, "%zu", rest);

    length = rest + (size_t)snprintf(NULL, 0, "%zu", length);
    buffer_printf(out, "%zu %s%s=", length, prefix, key);
    buffer_append(out, value, size);
    buffer_append(out, "\n", 1);
}

static void add_text(struct buffer *out, const char *key, const char *text)
{
    if (text)
        add_record(out, "", key, text, strlen(text));
}

static void add_number(struct buffer *out, const char *key, int64_t number)
{
    char text[24];

    snprintf(text, sizeof(text), "%" PRId64, number);
    add_text(out, key, text);
}

int pax_add_attribute(struct buffer *attributes, const char *name, const void *value, size_t size,
                      struct error *err)
{
    if (strchr(name, '='))
        return fail(err, ERROR_BAD_NAME, "the name of the attribute '%s' holds '='", name);
    add_record(attributes, "SCHILY.xattr.", name, value, size);
    return 0;
}

static void put_octal(char *field, size_t size, uint64_t value)
{
    for (size_t i = size - 1; i-- > 0; value >>= 3)
        field[i] = (char)('0' + (value & 7));
}
#define PUT_OCTAL(field, value) put_octal(field, sizeof(field), value)

/* Names, owners, times and sizes are in the extended header, where they have no limit. */
static void add_header(struct buffer *out, char type, const struct stat *info, uint64_t size)
{
    struct header header = {.name = "-", .type = type, .magic = TMAGIC, .version = {'0', '0'}};
    unsigned sum = 0;

    header.target[0] = type == LNKTYPE || type == SYMTYPE ? '-' : '\0';
    PUT_OCTAL(header.mode, info->st_mode & ALLPERMS);
    PUT_OCTAL(header.size, size);
    PUT_OCTAL(header.major, major(info->st_rdev));
    PUT_OCTAL(header.minor, minor(info->st_rdev));
    memset(header.checksum, ' ', sizeof(header.checksum));
    for (size_t i = 0; i < sizeof(header); i++)
        sum += ((const unsigned char *)&header)[i];
    PUT_OCTAL(header.checksum, sum);
    buffer_append(out, &header, sizeof(header));
}

static char type_of(const struct pax_entry *entry)
{
    switch (entry->hard_link ? 0 : entry->info.st_mode & S_IFMT) {
    case S_IFREG:
        return REGTYPE;
    case S_IFDIR:
        return DIRTYPE;
    case S_IFLNK:
        return SYMTYPE;
    case S_IFCHR:
        return CHRTYPE;
    case S_IFBLK:
        return BLKTYPE;
    case S_IFIFO:
        return FIFOTYPE;
    default:
        return LNKTYPE;
    }
}

static void pad(struct buffer *out, uint64_t content_size)
{
    buffer_append(out, zeros, -content_size % BLOCK);
}

/* `stored` bytes of content will follow. `map` is NULL unless they have holes between them. */
static void add_entry(struct buffer *out, const struct pax_entry *entry, off_t stored,
                      const char *map)
{
    SCOPED_BUFFER struct buffer records = {0};
    const struct stat *info = &entry->info;
    char type = type_of(entry);

    add_text(&records, "hdrcharset", "BINARY");
    add_text(&records, "path", entry->path);
    add_text(&records, "linkpath", type == LNKTYPE ? entry->hard_link : entry->target);
    add_number(&records, "uid", info->st_uid);
    add_number(&records, "gid", info->st_gid);
    add_number(&records, "mtime", info->st_mtime);
    add_number(&records, "size", stored);
    if (map)
        add_number(&records, "GNU.sparse.size", info->st_size);
    add_text(&records, "GNU.sparse.map", map);
    buffer_append(&records, entry->attributes->data, entry->attributes->size);
    add_header(out, EXTENDED_TYPE, info, records.size);
    buffer_append(out, records.data, records.size);
    pad(out, records.size);
    add_header(out, type, info, 0);
}

void pax_add_entry(struct buffer *out, const struct pax_entry *entry)
{
    add_entry(out, entry, 0, NULL);
}

struct extent {
    off_t start;
    off_t end;
};

/* The first extent of data at or after `from`; an empty one at the file's end if there is none. */
static struct extent find_data(int fd, off_t from, off_t size)
{
    /* cppcheck-suppress invalidFunctionArg ; it knows only the three of POSIX */
    off_t start = lseek(fd, from, SEEK_DATA);

    if (start < 0)
        return (struct extent){errno == ENXIO ? size : from, size};
    /* cppcheck-suppress invalidFunctionArg ; it knows only the three of POSIX */
    off_t end = lseek(fd, start, SEEK_HOLE);
    return (struct extent){MIN(start, size), end > start ? MIN(end, size) : size};
}

/* Lists the data extents, and writes them as "START,LENGTH,...". Returns their total length. */
static off_t map_file(int fd, const struct stat *info, struct buffer *extents, struct buffer *map)
{
    off_t stored = 0;

    for (struct extent extent = {0, 0}; extent.end < info->st_size;) {
        bool full = extents->size == EXTENTS_MAX * sizeof(extent);

        if (full || info->st_blocks * S_BLKSIZE >= info->st_size)
            extent = (struct extent){extent.end, info->st_size};
        else
            extent = find_data(fd, extent.end, info->st_size);
        stored += extent.end - extent.start;
        buffer_append(extents, &extent, sizeof(extent));
        buffer_printf(map, "%s%jd,%jd", map->size ? "," : "", (intmax_t)extent.start,
                      (intmax_t)(extent.end - extent.start));
    }
    return stored;
}

int pax_add_file(struct buffer *out, const struct pax_entry *entry, int fd, pax_drain *drain,
                 void *context, struct error *err)
{
    SCOPED_BUFFER struct buffer extents = {0};
    SCOPED_BUFFER struct buffer map = {0};
    off_t stored = map_file(fd, &entry->info, &extents, &map);
    char chunk[CHUNK];

    add_entry(out, entry, stored, stored < entry->info.st_size ? map.data : NULL);
    for (size_t i = 0; i < extents.size; i += sizeof(struct extent)) {
        struct extent extent;

        memcpy(&extent, extents.data + i, sizeof(extent));
        for (off_t at = extent.start; at < extent.end; at += (off_t)CHUNK) {
            size_t count = MIN((size_t)(extent.end - at), CHUNK);

            if (fd_read_at(fd, chunk, count, (uint64_t)at) < 0)
                return fail_errno(err, "cannot read all of %s", entry->path);
            buffer_append(out, chunk, count);
            if (drain(context, err) < 0)
                return -1;
        }
    }
    pad(out, (uint64_t)stored);
    return 0;
}

void pax_end(struct buffer *out)
{
    buffer_append(out, zeros, sizeof(zeros));
}
