/* The direct functions, as in vmm/base/sha256.c. */
#define OPENSSL_API_COMPAT 10101

#include "guest-agent/egress/certificate.h"

#include <ctype.h>
#include <openssl/sha.h>
#include <string.h>

#include "vmm/base/base64.h"
#include "vmm/base/memory.h"

#define PEM_BEGIN "-----BEGIN CERTIFICATE-----"
#define PEM_END "-----END CERTIFICATE-----"
#define DER_UTF8 0x0c
#define DER_PRINTABLE 0x13
#define DER_IA5 0x16
#define DER_LONG_FORM 0x80

void sha1_of(const void *data, size_t size, uint8_t digest[SHA1_SIZE])
{
    SHA_CTX state;

    SHA1_Init(&state);
    SHA1_Update(&state, data, size);
    SHA1_Final(digest, &state);
}

struct der der_take(struct bytes *rest)
{
    const struct der none = {0, {rest->data, 0}, {rest->data, 0}};
    const uint8_t *data = rest->data;

    if (rest->size < 2 || data[0] == 0 || data[1] == DER_LONG_FORM)
        return none;
    const size_t head = data[1] < DER_LONG_FORM ? 2 : 2U + data[1] - DER_LONG_FORM;
    size_t size = data[1] < DER_LONG_FORM ? data[1] : 0;
    if (head > MIN(rest->size, 2 + sizeof(uint32_t)))
        return none;
    for (size_t i = 2; i < head; i++)
        size = size << 8 | data[i];
    if (size > rest->size - head)
        return none;
    *rest = (struct bytes){data + head + size, rest->size - head - size};
    return (struct der){data[0], {data, head + size}, {data + head, size}};
}

void der_wrap(struct buffer *buffer, size_t start, uint8_t tag)
{
    const size_t size = buffer->size - start;
    uint8_t head[2 + sizeof(size)] = {tag, (uint8_t)size};
    size_t digits = 0;

    while (size >= DER_LONG_FORM && digits < sizeof(size) && size >> 8 * digits)
        head[1] = (uint8_t)(DER_LONG_FORM + ++digits);
    for (size_t i = 0; i < digits; i++)
        head[2 + i] = (uint8_t)(size >> 8 * (digits - 1 - i));
    buffer_append(buffer, head, 2 + digits);
    memmove(buffer->data + start + 2 + digits, buffer->data + start, size);
    memcpy(buffer->data + start, head, 2 + digits);
}

/* RFC 5280, 4.1. */
static bool find_fields(struct certificate *certificate)
{
    struct bytes rest = BYTES_OF(certificate->der);

    rest = der_take(&rest).content;
    rest = der_take(&rest).content;
    const struct der first = der_take(&rest);
    certificate->serial = first.tag == DER_TAGGED ? der_take(&rest).whole : first.whole;
    der_take(&rest); /* the algorithm */
    certificate->issuer = der_take(&rest).whole;
    der_take(&rest); /* the dates */
    certificate->subject = der_take(&rest).whole;
    return certificate->subject.size > 0;
}

static void add(struct certificates *list, const char *pem, size_t size)
{
    struct certificate made = {0};
    struct error ignored;

    if (base64_decode(&made.der, pem + strlen(PEM_BEGIN), size - strlen(PEM_BEGIN PEM_END),
                      &ignored) < 0 ||
        !find_fields(&made)) {
        buffer_free(&made.der);
        return;
    }
    buffer_printf(&made.pem, "%.*s\n", (int)size, pem);
    list->items = memory_resize(list->items, list->count + 1, sizeof(made));
    list->items[list->count++] = made;
}

struct certificates certificates_parse(const char *bundle, const char *known)
{
    const char *known_end = known + strlen(known);
    struct certificates list = {0};
    const char *last = known;
    const char *end;

    for (const char *at = bundle;
         (at = strstr(at, PEM_BEGIN)) && (end = strstr(at + strlen(PEM_BEGIN), PEM_END));
         at = end) {
        const size_t size = (size_t)(end - at) + strlen(PEM_END);
        /* Bundles are mostly in the same order, so the search starts at the last match. */
        const char *found = memmem(last, (size_t)(known_end - last), at, size)
                                ?: memmem(known, (size_t)(known_end - known), at, size);
        if (found)
            last = found;
        else
            add(&list, at, size);
    }
    return list;
}

void certificates_free(struct certificates *certificates)
{
    for (size_t i = 0; i < certificates->count; i++) {
        buffer_free(&certificates->items[i].pem);
        buffer_free(&certificates->items[i].der);
    }
    free(TAKE(certificates->items));
    certificates->count = 0;
}

/* Text becomes UTF-8 in lower case, with single spaces between its words. */
static void append_canonical(struct buffer *out, struct der value)
{
    const size_t start = out->size;
    bool after_space = false;

    if (value.tag != DER_UTF8 && value.tag != DER_PRINTABLE && value.tag != DER_IA5) {
        buffer_append(out, value.whole.data, value.whole.size);
        return;
    }
    for (size_t i = 0; i < value.content.size; i++) {
        const uint8_t byte = value.content.data[i];
        if (!isspace(byte))
            buffer_printf(out, "%s%c", after_space && out->size > start ? " " : "", tolower(byte));
        after_space = isspace(byte);
    }
    der_wrap(out, start, DER_UTF8);
}

uint32_t certificate_subject_hash(const struct certificate *certificate)
{
    SCOPED_BUFFER struct buffer name = {0};
    struct bytes sets =
        der_take(&(struct bytes){certificate->subject.data, certificate->subject.size}).content;
    uint8_t digest[SHA1_SIZE];

    for (struct der set; (set = der_take(&sets)).tag;) {
        const size_t set_start = name.size;
        for (struct der pair; (pair = der_take(&set.content)).tag;) {
            const size_t start = name.size;
            const struct bytes type = der_take(&pair.content).whole;
            buffer_append(&name, type.data, type.size);
            append_canonical(&name, der_take(&pair.content));
            der_wrap(&name, start, DER_SEQUENCE);
        }
        der_wrap(&name, set_start, DER_SET);
    }
    sha1_of(name.data, name.size, digest);
    return (uint32_t)digest[3] << 24 | (uint32_t)digest[2] << 16 | (uint32_t)digest[1] << 8 |
           digest[0];
}
