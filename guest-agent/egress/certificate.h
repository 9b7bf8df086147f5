/* X.509 certificates, as far as trust stores need to know them. Nothing here verifies one. */
#pragma once

#include <stdbool.h>

#include "vmm/base/buffer.h"

#define SHA1_SIZE 20

#define DER_SEQUENCE 0x30
#define DER_SET 0x31
#define DER_TAGGED 0xa0 /* [0] */
#define DER_OCTETS 0x04

/* Borrowed bytes. */
struct bytes {
    const uint8_t *data;
    size_t size;
};
#define BYTES_OF(buffer) ((struct bytes){(const uint8_t *)((buffer).data ?: ""), (buffer).size})

struct der {
    uint8_t tag; /* 0 if there was no whole element */
    struct bytes whole;
    struct bytes content;
};

/* Takes the next element off `rest`. */
struct der der_take(struct bytes *rest);
/* Makes all of `buffer` from `start` on the content of an element. */
void der_wrap(struct buffer *buffer, size_t start, uint8_t tag);

struct certificate {
    struct buffer pem;
    struct buffer der;
    struct bytes serial; /* whole elements, within `der` */
    struct bytes issuer;
    struct bytes subject;
};

struct certificates {
    struct certificate *items;
    size_t count;
};

/* Those of the PEM certificates in `bundle` that the text `known` lacks. */
struct certificates certificates_parse(const char *bundle, const char *known);
void certificates_free(struct certificates *certificates);

/* The hash of its subject, by which OpenSSL finds a certificate in a folder. */
uint32_t certificate_subject_hash(const struct certificate *certificate);

void sha1_of(const void *data, size_t size, uint8_t digest[SHA1_SIZE]);
