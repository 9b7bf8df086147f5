#include "vmm/base/pax.h"

#include <ctype.h>
#include <errno.h>
#include <inttypes.h>
#include <stdio.h>
#include <string.h>
#include <sys/sysmacros.h>
#include <tar.h>
#include <unistd.h>

#include "vmm/base/fd.h"

#define BLOCK 512
#define NAME_SIZE 100
#define EXTENDED_TYPE 'x'
#define CHUNK (64 * KIB)

struct header {
    char name[NAME_SIZE], mode[8], uid[8], gid[8], size[12], mtime[12], checksum[8];
    char type, target[NAME_SIZE], magic[6], version[2], user[32], group[32], major[8], minor[8];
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

/* A value that does not fit its field goes in the extended header, where it has no limit. */
static void put_number(char *field, size_t size, struct buffer *records, const char *key,
                       int64_t value)
{
    const bool fits = value >= 0 && value >> 3 * (size - 1) == 0;

    put_octal(field, size, fits ? (uint64_t)value : 0);
    if (!fits)
        add_number(records, key, value);
}
#define PUT_NUMBER(field, ...) put_number(field, sizeof(field), __VA_ARGS__)

static bool fits_name(const char *text)
{
    for (size_t i = 0; text && text[i]; i++) {
        if (i + 1 == NAME_SIZE || !isascii(text[i]))
            return false;
    }
    return true;
}

static void put_name(char field[NAME_SIZE], struct buffer *records, const char *key,
                     const char *text)
{
    if (!text)
        return;
    stpcpy(field, fits_name(text) ? text : "-");
    if (!fits_name(text))
        add_text(records, key, text);
}

static void add_header(struct buffer *out, struct header *header)
{
    unsigned sum = 0;

    memcpy(header->magic, TMAGIC, sizeof(header->magic));
    memcpy(header->version, TVERSION, sizeof(header->version));
    memset(header->checksum, ' ', sizeof(header->checksum));
    for (size_t i = 0; i < sizeof(*header); i++)
        sum += ((const unsigned char *)header)[i];
    PUT_OCTAL(header->checksum, sum);
    buffer_append(out, header, sizeof(*header));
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

void pax_end_file(struct buffer *out, uint64_t size)
{
    buffer_append(out, zeros, -size % BLOCK);
}

static void add_extended(struct buffer *out, const struct buffer *records)
{
    struct header header = {.name = "-", .type = EXTENDED_TYPE};

    PUT_OCTAL(header.mode, 0);
    PUT_OCTAL(header.size, records->size);
    add_header(out, &header);
    buffer_append(out, records->data, records->size);
    pax_end_file(out, records->size);
}

void pax_begin_file(struct buffer *out, const struct pax_entry *entry, const struct pax_map *map)
{
    SCOPED_BUFFER struct buffer records = {0};
    const struct stat *info = &entry->info;
    struct header header = {.type = type_of(entry)};
    const char *target = header.type == LNKTYPE ? entry->hard_link : entry->target;

    if (!fits_name(entry->path) || !fits_name(target))
        add_text(&records, "hdrcharset", "BINARY");
    put_name(header.name, &records, "path", entry->path);
    put_name(header.target, &records, "linkpath", target);
    PUT_NUMBER(header.uid, &records, "uid", info->st_uid);
    PUT_NUMBER(header.gid, &records, "gid", info->st_gid);
    PUT_NUMBER(header.mtime, &records, "mtime", info->st_mtime);
    PUT_NUMBER(header.size, &records, "size", (int64_t)map->size);
    PUT_OCTAL(header.mode, info->st_mode & ALLPERMS);
    PUT_OCTAL(header.major, major(info->st_rdev));
    PUT_OCTAL(header.minor, minor(info->st_rdev));
    if (map->count > 0 && map->size < (uint64_t)info->st_size) {
        add_number(&records, "GNU.sparse.size", info->st_size);
        add_number(&records, "GNU.sparse.numblocks", (int64_t)map->count);
        add_text(&records, "GNU.sparse.map", map->text.data);
    }
    buffer_append(&records, entry->attributes->data, entry->attributes->size);
    if (records.size > 0)
        add_extended(out, &records);
    add_header(out, &header);
}

void pax_add_entry(struct buffer *out, const struct pax_entry *entry)
{
    pax_begin_file(out, entry, &(struct pax_map){0});
}

void pax_map_add(struct pax_map *map, uint64_t start, uint64_t end)
{
    buffer_printf(&map->text, "%s%" PRIu64 ",%" PRIu64, map->count++ ? "," : "", start,
                  end - start);
    map->size += end - start;
}

void pax_map_free(struct pax_map *map)
{
    buffer_free(&map->text);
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

static void map_file(int fd, const struct stat *info, struct buffer *extents, struct pax_map *map)
{
    for (struct extent extent = {0, 0}; extent.end < info->st_size;) {
        if (map->count + 1 == PAX_EXTENTS_MAX || info->st_blocks * S_BLKSIZE >= info->st_size)
            extent = (struct extent){extent.end, info->st_size};
        else
            extent = find_data(fd, extent.end, info->st_size);
        buffer_append(extents, &extent, sizeof(extent));
        pax_map_add(map, (uint64_t)extent.start, (uint64_t)extent.end);
    }
}

int pax_add_file(struct buffer *out, const struct pax_entry *entry, int fd, pax_drain *drain,
                 void *context, struct error *err)
{
    SCOPED_BUFFER struct buffer extents = {0};
    SCOPED_PAX_MAP struct pax_map map = {0};
    char chunk[CHUNK];

    map_file(fd, &entry->info, &extents, &map);
    pax_begin_file(out, entry, &map);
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
    pax_end_file(out, map.size);
    return 0;
}

void pax_end(struct buffer *out)
{
    buffer_append(out, zeros, sizeof(zeros));
}
