#include "vmm/protocol/guest_text.h"

#include <stdio.h>
#include <string.h>

#include "vmm/base/base64.h"
#include "vmm/base/unicode.h"

static bool is_valid(const char *bytes, size_t size)
{
    uint32_t point;

    for (size_t at = 0, length; at < size; at += length) {
        length =
            (unsigned char)bytes[at] < 0x80 ? 1 : unicode_decode(bytes + at, size - at, &point);
        if (length == 0)
            return false;
    }
    return true;
}

static json_object *new_string(const char *text, size_t size)
{
    json_object *value = json_object_new_string_len(size ? text : "", (int)size);

    if (!value)
        abort();
    return value;
}

json_object *json_new_valid_text(const char *bytes, size_t size)
{
    SCOPED_BUFFER struct buffer repaired = {0};

    if (is_valid(bytes, size))
        return new_string(bytes, size);
    unicode_append_valid(&repaired, bytes, size);
    return new_string(repaired.data, repaired.size);
}

void json_set_bytes(json_object *object, const char *key, const char *bytes, size_t size)
{
    SCOPED_BUFFER struct buffer exact = {0};
    char exact_key[64];

    if (is_valid(bytes, size)) {
        json_set(object, key, new_string(bytes, size));
        return;
    }
    base64_append(&exact, bytes, size);
    snprintf(exact_key, sizeof(exact_key), "%s_base64", key);
    json_set(object, key, json_new_valid_text(bytes, size));
    json_set(object, exact_key, new_string(exact.data, exact.size));
}

void json_set_path(json_object *object, const char *key, const char *base, const char *path)
{
    SCOPED_BUFFER struct buffer joined = {0};
    bool needs_slash = *base && *path && base[strlen(base) - 1] != '/';

    buffer_printf(&joined, "%s%s%s", base, needs_slash ? "/" : "", path);
    json_set_bytes(object, key, joined.data, joined.size);
}

size_t text_whole_size(const char *bytes, size_t size)
{
    for (size_t back = 1; back <= MIN(size, 3); back++) {
        unsigned char byte = (unsigned char)bytes[size - back];
        size_t length = byte >= 0xf0 ? 4 : byte >= 0xe0 ? 3 : byte >= 0xc0 ? 2 : 1;

        if ((byte & 0xc0) != 0x80)
            return length > back ? size - back : size;
    }
    return size;
}
