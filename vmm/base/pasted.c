#include "vmm/base/pasted.h"

#include <stdbool.h>
#include <string.h>

#include "vmm/base/macros.h"

/* The length of the blank character at the start, or at the end, of the text; 0 if none. */
static size_t blank_length(const char *text, size_t size, bool at_end)
{
    static const char *const blanks[] = {
        " ", "\t", "\n", "\r", "\v", "\f", "\xef\xbb\xbf", "\xc2\xa0", "\xe2\x80\x8b",
    };

    for (size_t i = 0; i < ARRAY_LEN(blanks); i++) {
        const size_t length = strlen(blanks[i]);
        if (length <= size && !memcmp(at_end ? text + size - length : text, blanks[i], length))
            return length;
    }
    return 0;
}

const char *pasted_trim(const char *text, size_t *size)
{
    for (size_t length; (length = blank_length(text, *size, false)) > 0; *size -= length)
        text += length;
    for (size_t length; (length = blank_length(text, *size, true)) > 0;)
        *size -= length;
    return text;
}

/* Returns the new size. Anything but ASCII in UTF-16 is left as it is. */
static size_t narrow_utf16(char *data, size_t size)
{
    if (size < 2 || size % 2 != 0 ||
        (memcmp(data, "\xff\xfe", 2) != 0 && memcmp(data, "\xfe\xff", 2) != 0))
        return size;
    const size_t low = data[0] == '\xfe';
    for (size_t at = 2; at < size; at += 2) {
        if (data[at + !low] != 0 || (unsigned char)data[at + low] > 0x7f)
            return size;
    }
    for (size_t at = 2; at < size; at += 2)
        data[at / 2 - 1] = data[at + low];
    return size / 2 - 1;
}

size_t pasted_clean(char *data, size_t size)
{
    if (size == 0)
        return 0;
    size_t kept = narrow_utf16(data, size);
    const char *start = pasted_trim(data, &kept);

    memmove(data, start, kept);
    explicit_bzero(data + kept, size - kept);
    return kept;
}
