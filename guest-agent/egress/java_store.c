#include "guest-agent/egress/java_store.h"

#include <endian.h>
#include <stdio.h>
#include <string.h>

#include "vmm/protocol/relay.h"

/* The name of every sandbox's CA starts with this, and so do the aliases that are made here. */
#define MARK RELAY_CA_NAME

#define JKS_HEAD "\xfe\xed\xfe\xed\0\0\0\2"
#define JKS_HEAD_SIZE 8
#define JKS_PRIVATE_KEY 1
#define JKS_CERTIFICATE 2
#define JKS_DATE_SIZE 8

/* Whole DER elements. */
#define OID_DATA "\x06\x09\x2a\x86\x48\x86\xf7\x0d\x01\x07\x01"
#define OID_CERTIFICATE_BAG "\x06\x0b\x2a\x86\x48\x86\xf7\x0d\x01\x0c\x0a\x01\x03"
#define OID_X509 "\x06\x0a\x2a\x86\x48\x86\xf7\x0d\x01\x09\x16\x01"
#define OID_FRIENDLY_NAME "\x06\x09\x2a\x86\x48\x86\xf7\x0d\x01\x09\x14"
/* Oracle's attribute for a trusted certificate, with the value "any usage". */
#define TRUSTED_ATTRIBUTE                                                                          \
    "\x30\x16\x06\x0c\x60\x86\x48\x01\x86\xf9\x66\xad\xca\x7b\x01\x01\x31\x06\x06\x04\x55\x1d\x25" \
    "\0"
#define DER_UTF16 0x1e

#define APPEND_LITERAL(buffer, text) buffer_append(buffer, text, sizeof(text) - 1)

static void append_utf16(struct buffer *out, const char *text)
{
    for (; *text; text++)
        buffer_append(out, (char[]){0, *text}, 2);
}

static void append_unless_marked(struct buffer *out, struct bytes entry)
{
    SCOPED_BUFFER struct buffer wide = {0};

    append_utf16(&wide, MARK);
    if (!memmem(entry.data, entry.size, MARK, strlen(MARK)) &&
        !memmem(entry.data, entry.size, wide.data, wide.size))
        buffer_append(out, entry.data, entry.size);
}

struct alias {
    char text[40];
};

static struct alias alias_of(size_t index)
{
    struct alias alias;

    snprintf(alias.text, sizeof(alias.text), MARK "%zu", index);
    return alias;
}

/* A cursor whose data is NULL has run off the end. */
static void skip(struct bytes *rest, size_t size)
{
    *rest = rest->data && size <= rest->size ? (struct bytes){rest->data + size, rest->size - size}
                                             : (struct bytes){0};
}

static size_t take_number(struct bytes *rest, size_t digits)
{
    size_t number = 0;

    for (size_t i = 0; i < MIN(digits, rest->size); i++)
        number = number << 8 | rest->data[i];
    skip(rest, digits);
    return number;
}

static void append_number(struct buffer *out, size_t number, size_t digits)
{
    while (digits-- > 0)
        buffer_append(out, &(uint8_t){(uint8_t)(number >> 8 * digits)}, 1);
}

static void append_field(struct buffer *out, const void *data, size_t size, size_t digits)
{
    append_number(out, size, digits);
    buffer_append(out, data, size);
}

static void skip_jks_entry(struct bytes *rest)
{
    const size_t type = take_number(rest, 4);
    size_t certificates = 1;

    skip(rest, take_number(rest, 2) + JKS_DATE_SIZE);
    if (type == JKS_PRIVATE_KEY) {
        skip(rest, take_number(rest, 4));
        certificates = take_number(rest, 4);
    }
    while (rest->data && certificates-- > 0) {
        skip(rest, take_number(rest, 2));
        skip(rest, take_number(rest, 4));
    }
}

/* The checksum at a store's end covers its password too. */
static void sum_jks(struct bytes body, uint8_t digest[SHA1_SIZE])
{
    SCOPED_BUFFER struct buffer text = {0};

    append_utf16(&text, "changeit");
    APPEND_LITERAL(&text, "Mighty Aphrodite");
    buffer_append(&text, body.data, body.size);
    sha1_of(text.data, text.size, digest);
}

static bool edit_jks(struct bytes store, const struct certificates *added, struct buffer *out)
{
    struct bytes rest = {store.data, store.size - SHA1_SIZE};
    uint8_t digest[SHA1_SIZE];
    size_t count = added->count;

    sum_jks(rest, digest);
    if (memcmp(digest, rest.data + rest.size, SHA1_SIZE) != 0)
        return false;
    skip(&rest, JKS_HEAD_SIZE + 4);
    buffer_append(out, store.data, JKS_HEAD_SIZE + 4);
    while (rest.size > 0) {
        const struct bytes start = rest;
        const size_t before = out->size;
        skip_jks_entry(&rest);
        if (!rest.data)
            return false;
        append_unless_marked(out, (struct bytes){start.data, start.size - rest.size});
        count += out->size > before;
    }
    for (size_t i = 0; i < added->count; i++) {
        const struct alias alias = alias_of(i);
        append_number(out, JKS_CERTIFICATE, 4);
        append_field(out, alias.text, strlen(alias.text), 2);
        append_number(out, 0, JKS_DATE_SIZE);
        append_field(out, "X.509", strlen("X.509"), 2);
        append_field(out, added->items[i].der.data, added->items[i].der.size, 4);
    }
    memcpy(out->data + JKS_HEAD_SIZE, &(uint32_t){htobe32((uint32_t)count)}, 4);
    sum_jks(BYTES_OF(*out), digest);
    buffer_append(out, digest, sizeof(digest));
    return true;
}

/* Makes `out`, from `start` on, the octets of SEQUENCE { type, [0] OCTET STRING }. */
static void wrap_octets(struct buffer *out, size_t start, const char *type)
{
    SCOPED_BUFFER struct buffer octets = {0};

    buffer_append(&octets, out->data + start, out->size - start);
    der_wrap(&octets, 0, DER_OCTETS);
    der_wrap(&octets, 0, DER_TAGGED);
    out->size = start;
    buffer_append(out, type, strlen(type));
    buffer_append(out, octets.data, octets.size);
    der_wrap(out, start, DER_SEQUENCE);
}

/* The reverse, for octets that hold a sequence. Gives no element for encrypted content. */
static struct der unwrap_data(struct bytes content)
{
    const struct bytes type = der_take(&content).whole;

    if (type.size != strlen(OID_DATA) || memcmp(type.data, OID_DATA, type.size) != 0)
        return (struct der){0};
    content = der_take(&content).content;
    content = der_take(&content).content;
    return der_take(&content);
}

/* RFC 7292, 4.2.3. */
static void append_bag(struct buffer *out, const struct certificate *certificate, size_t index)
{
    const size_t bag = out->size;

    APPEND_LITERAL(out, OID_CERTIFICATE_BAG);
    const size_t value = out->size;
    buffer_append(out, certificate->der.data, certificate->der.size);
    wrap_octets(out, value, OID_X509);
    der_wrap(out, value, DER_TAGGED);

    const size_t attributes = out->size;
    APPEND_LITERAL(out, TRUSTED_ATTRIBUTE);
    const size_t name = out->size;
    APPEND_LITERAL(out, OID_FRIENDLY_NAME);
    const size_t text = out->size;
    append_utf16(out, alias_of(index).text);
    der_wrap(out, text, DER_UTF16);
    der_wrap(out, text, DER_SET);
    der_wrap(out, name, DER_SEQUENCE);
    der_wrap(out, attributes, DER_SET);
    der_wrap(out, bag, DER_SEQUENCE);
}

static bool edit_pkcs12(struct bytes store, const struct certificates *added, struct buffer *out)
{
    struct bytes rest = der_take(&store).content;
    const struct bytes version = der_take(&rest).whole;
    struct der safes = unwrap_data(der_take(&rest).content);
    size_t next = 0;

    /* With a password, a MAC would follow. */
    if (safes.tag != DER_SEQUENCE || rest.size > 0 || store.size > 0)
        return false;
    buffer_append(out, version.data, version.size);
    for (struct der safe; (safe = der_take(&safes.content)).tag;) {
        struct der bags = unwrap_data(safe.content);
        const size_t start = out->size;
        for (struct der bag; (bag = der_take(&bags.content)).tag;)
            append_unless_marked(out, bag.whole);
        if (bags.tag != DER_SEQUENCE || bags.content.size > 0)
            return false;
        for (; next < added->count; next++)
            append_bag(out, &added->items[next], next);
        der_wrap(out, start, DER_SEQUENCE);
        wrap_octets(out, start, OID_DATA);
    }
    der_wrap(out, version.size, DER_SEQUENCE);
    wrap_octets(out, version.size, OID_DATA);
    der_wrap(out, 0, DER_SEQUENCE);
    return safes.content.size == 0;
}

bool java_store_edit(struct bytes store, const struct certificates *added, struct buffer *out)
{
    if (store.size >= JKS_HEAD_SIZE + 4 + SHA1_SIZE && !memcmp(store.data, JKS_HEAD, JKS_HEAD_SIZE))
        return edit_jks(store, added, out);
    return store.size > 0 && *store.data == DER_SEQUENCE && edit_pkcs12(store, added, out);
}
