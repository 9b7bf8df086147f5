#include "vmm/base/base64.h"

#include <openssl/evp.h>
#include <string.h>

void base64_append(struct buffer *buffer, const void *data, size_t size)
{
    unsigned char text[4 * KIB + 1];
    size_t done = 0;

    do {
        const size_t count = MIN(size - done, 3 * KIB);
        const int length =
            count ? EVP_EncodeBlock(text, (const uint8_t *)data + done, (int)count) : 0;
        buffer_append(buffer, text, (size_t)length);
        done += count;
    } while (done < size);
}

void base64url_append(struct buffer *buffer, const void *data, size_t size)
{
    const size_t start = buffer->size;

    base64_append(buffer, data, size);
    while (buffer->size > start && buffer->data[buffer->size - 1] == '=')
        buffer->data[--buffer->size] = '\0';
    for (char *at = buffer->data + start; (at = strpbrk(at, "+/"));)
        *at = *at == '+' ? '-' : '_';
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
            buffer_append(buffer, bytes, used);
            used = 0;
        }
    }
    if (bits == 6)
        return fail(err, ERROR_BAD_BASE64, "the base64 is cut short");
    buffer_append(buffer, bytes, used);
    return 0;
}
