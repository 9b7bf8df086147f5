#include "vmm/base/base64.h"

#include <openssl/evp.h>
#include <string.h>

int base64_append(struct buffer *buffer, const void *data, size_t size, struct error *err)
{
    unsigned char text[4 * KIB + 1];
    size_t done = 0;

    do {
        const size_t count = MIN(size - done, 3 * KIB);
        const int length =
            count ? EVP_EncodeBlock(text, (const uint8_t *)data + done, (int)count) : 0;
        if (buffer_append(buffer, text, (size_t)length, err) < 0)
            return -1;
        done += count;
    } while (done < size);
    return 0;
}

int base64url_append(struct buffer *buffer, const void *data, size_t size, struct error *err)
{
    const size_t start = buffer->size;

    if (base64_append(buffer, data, size, err) < 0)
        return -1;
    while (buffer->size > start && buffer->data[buffer->size - 1] == '=')
        buffer->data[--buffer->size] = '\0';
    for (char *at = buffer->data + start; (at = strpbrk(at, "+/"));)
        *at = *at == '+' ? '-' : '_';
    return 0;
}

static int digit_value(char digit)
{
    if (digit >= 'A' && digit <= 'Z')
        return digit - 'A';
    if (digit >= 'a' && digit <= 'z')
        return digit - 'a' + 26;
    if (digit >= '0' && digit <= '9')
        return digit - '0' + 52;
    return digit == '+' || digit == '-' ? 62 : digit == '/' || digit == '_' ? 63 : -1;
}

int base64_decode(struct buffer *buffer, const char *text, size_t size, struct error *err)
{
    unsigned char bytes[4 * KIB];
    size_t used = 0;
    unsigned pending = 0;
    unsigned bits = 0;
    unsigned padding = 0;

    for (size_t i = 0; i < size; i++) {
        int value = digit_value(text[i]);

        if (value < 0 && text[i] && strchr(" \t\r\n", text[i]))
            continue;
        if (text[i] == '=' && ++padding <= bits / 2)
            continue;
        if (value < 0 || padding)
            return fail(err, ERROR_BAD_BASE64, "character %zu is not base64", i + 1);
        pending = pending << 6 | (unsigned)value;
        bits += 6;
        if (bits >= 8) {
            bits -= 8;
            bytes[used++] = (unsigned char)(pending >> bits);
        }
        if (used == sizeof(bytes)) {
            if (buffer_append(buffer, bytes, used, err) < 0)
                return -1;
            used = 0;
        }
    }
    if (bits == 6)
        return fail(err, ERROR_BAD_BASE64, "the base64 is cut short");
    return buffer_append(buffer, bytes, used, err);
}
