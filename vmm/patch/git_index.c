#include "vmm/patch/git_index.h"

#include <limits.h>
#include <string.h>

#include "vmm/base/hex.h"

#define HEADER_SIZE 12
#define STAT_SIZE 40
#define FLAGS_SIZE 2
#define FLAG_EXTENDED 0x40 /* in the first byte of the flags */
#define EXTENSION_HEADER_SIZE 8

struct cursor {
    const unsigned char *at;
    size_t left;
};

/* Returns the next `size` bytes, or NULL. */
static const unsigned char *take(struct cursor *cursor, size_t size)
{
    if (size > cursor->left)
        return NULL;
    cursor->left -= size;
    return (cursor->at += size) - size;
}

static uint32_t big_endian(const unsigned char *bytes)
{
    return (uint32_t)bytes[0] << 24 | (uint32_t)bytes[1] << 16 | (uint32_t)bytes[2] << 8 | bytes[3];
}

/* In version 4, a path begins with how many bytes to drop from the end of the one before. */
static bool take_dropped(struct cursor *cursor, size_t *dropped)
{
    *dropped = 0;
    for (const unsigned char *byte; *dropped < PATH_MAX && (byte = take(cursor, 1));) {
        *dropped += *byte & 0x7f;
        if (!(*byte & 0x80))
            return true;
        *dropped = (*dropped + 1) << 7;
    }
    return false;
}

/* `path` holds the previous entry's path, and gets this one's. */
static bool take_entry(struct cursor *cursor, uint32_t version, size_t id_size, char path[PATH_MAX])
{
    const unsigned char *start = take(cursor, STAT_SIZE + id_size + FLAGS_SIZE);
    size_t dropped = strlen(path);

    if (!start || ((start[STAT_SIZE + id_size] & FLAG_EXTENDED) && !take(cursor, FLAGS_SIZE)) ||
        (version == 4 && !take_dropped(cursor, &dropped)) || dropped > strlen(path))
        return false;
    const size_t kept = strlen(path) - dropped;
    const size_t size = strnlen((const char *)cursor->at, cursor->left) + 1;
    const unsigned char *rest = take(cursor, size);
    if (!rest || kept + size > PATH_MAX)
        return false;
    memcpy(path + kept, rest, size);
    /* Before version 4, an entry is padded to a multiple of 8 bytes. */
    return version == 4 || take(cursor, (size_t)(start - cursor->at) % 8);
}

bool git_index_read(struct git_index_reader *reader, const void *data, size_t size)
{
    struct cursor cursor = {data, size};
    const unsigned char *header = take(&cursor, HEADER_SIZE);
    char path[PATH_MAX] = "";

    *reader->shared = '\0';
    if (!header || memcmp(header, "DIRC", 4) != 0)
        return false;
    const uint32_t version = big_endian(header + 4);
    if (version < 2 || version > 4)
        return false;
    for (uint32_t count = big_endian(header + 8); count > 0; count--) {
        if (!take_entry(&cursor, version, reader->id_size, path))
            return false;
        reader->visit(reader->context, path);
    }
    /* Extensions follow, and then a checksum. */
    while (cursor.left > reader->id_size && (header = take(&cursor, EXTENSION_HEADER_SIZE))) {
        const unsigned char *body = take(&cursor, big_endian(header + 4));

        if (!body)
            return false;
        if (!memcmp(header, "link", 4) && big_endian(header + 4) >= reader->id_size)
            hex_encode(reader->shared, body, reader->id_size);
    }
    return true;
}
