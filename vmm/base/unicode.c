#include "vmm/base/unicode.h"

#include <stdbool.h>
#include <string.h>

size_t unicode_decode(const char *text, size_t size, uint32_t *point)
{
    static const uint32_t least[] = {0, 0, 0x80, 0x800, 0x10000};
    const unsigned char *bytes = (const unsigned char *)text;

    if (size == 0)
        return 0;
    *point = bytes[0];
    if (*point < 0x80)
        return 1;
    size_t length = *point < 0xe0 ? 2 : *point < 0xf0 ? 3 : 4;
    if (*point < 0xc0 || *point > 0xf4 || length > size)
        return 0;
    *point &= 0x7fU >> length;
    for (size_t i = 1; i < length; i++) {
        if ((bytes[i] & 0xc0) != 0x80)
            return 0;
        *point = *point << 6 | (bytes[i] & 0x3fU);
    }
    bool surrogate = *point >= 0xd800 && *point <= 0xdfff;
    return *point < least[length] || *point > 0x10ffff || surrogate ? 0 : length;
}

void unicode_append(struct buffer *buffer, uint32_t point)
{
    static const unsigned char lead[] = {0, 0, 0xc0, 0xe0, 0xf0};
    size_t length = point < 0x80 ? 1 : point < 0x800 ? 2 : point < 0x10000 ? 3 : 4;
    unsigned char bytes[4];

    for (size_t i = length - 1; i > 0; i--, point >>= 6)
        bytes[i] = (unsigned char)(0x80 | (point & 0x3f));
    bytes[0] = (unsigned char)(lead[length] | point);
    buffer_append(buffer, bytes, length);
}

static bool is_hidden(uint32_t point)
{
    static const uint32_t ranges[][2] = {
        {0x0000, 0x001f}, {0x007f, 0x009f}, {0x00ad, 0x00ad}, {0x034f, 0x034f},
        {0x061c, 0x061c}, {0x115f, 0x1160}, {0x180b, 0x180f}, {0x200b, 0x200f},
        {0x2028, 0x202e}, {0x2060, 0x206f}, {0x3164, 0x3164}, {0xfe00, 0xfe0f},
        {0xfeff, 0xfeff}, {0xffa0, 0xffa0}, {0xfff0, 0xfffb}, {0xe0000, 0xe0fff},
    };

    for (size_t i = 0; i < ARRAY_LEN(ranges) && point >= ranges[i][0]; i++) {
        if (point <= ranges[i][1])
            return true;
    }
    return false;
}

static void append_escape(struct buffer *buffer, uint32_t point)
{
    if (point < 0x10000) {
        buffer_printf(buffer, "\\u%04x", point);
        return;
    }
    point -= 0x10000;
    buffer_printf(buffer, "\\u%04x\\u%04x", 0xd800 + (point >> 10), 0xdc00 + (point & 0x3ff));
}

static void append_cleaned(struct buffer *buffer, const char *text, size_t size, bool visible)
{
    size_t start = 0;

    for (size_t at = 0; at < size;) {
        uint32_t point;
        size_t length = unicode_decode(text + at, size - at, &point);
        if (length > 0 && !(visible && is_hidden(point))) {
            at += length;
            continue;
        }
        buffer_append(buffer, text + start, at - start);
        if (length > 0)
            append_escape(buffer, point);
        else
            unicode_append(buffer, UNICODE_REPLACEMENT);
        start = at += MAX(length, 1);
    }
    buffer_append(buffer, size > 0 ? text + start : "", size - start);
}

void unicode_append_valid(struct buffer *buffer, const char *text, size_t size)
{
    append_cleaned(buffer, text, size, false);
}

void unicode_append_visible(struct buffer *buffer, const char *text, size_t size)
{
    append_cleaned(buffer, text, size, true);
}

static uint32_t utf16_unit(const char *data, bool big_endian)
{
    return (uint32_t)(unsigned char)data[!big_endian] << 8 | (unsigned char)data[big_endian];
}

int unicode_append_file(struct buffer *buffer, const char *data, size_t size, struct error *err)
{
    const bool big_endian = size >= 2 && !memcmp(data, "\xfe\xff", 2);
    size_t at = 2;

    if (size >= 3 && !memcmp(data, "\xef\xbb\xbf", 3)) {
        buffer_append(buffer, data + 3, size - 3);
        return 0;
    }
    if (size < 2 || utf16_unit(data, big_endian) != 0xfeff) {
        buffer_append(buffer, size ? data : "", size);
        return 0;
    }
    for (; at + 2 <= size; at += 2) {
        uint32_t point = utf16_unit(data + at, big_endian);
        const uint32_t next = at + 4 <= size ? utf16_unit(data + at + 2, big_endian) : 0;

        if ((point & 0xfc00) == 0xd800 && (next & 0xfc00) == 0xdc00) {
            point = 0x10000 + ((point & 0x3ff) << 10) + (next & 0x3ff);
            at += 2;
        } else if ((point & 0xf800) == 0xd800) {
            break;
        }
        unicode_append(buffer, point);
    }
    return at == size ? 0 : fail(err, ERROR_BAD_USAGE, "the text is not valid UTF-16");
}
