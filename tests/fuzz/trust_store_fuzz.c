/* The agent's readers of certificates and Java stores. What is added to a store comes out again. */
#include "guest-agent/egress/java_store.h"
#include "tests/fuzz/fuzz.h"
#include "vmm/base/base64.h"

#define JKS_PREFIX "\0c\0h\0a\0n\0g\0e\0i\0tMighty Aphrodite"

static struct certificates read_as_certificate(const struct input *input)
{
    SCOPED_BUFFER struct buffer pem = {0};

    buffer_printf(&pem, "-----BEGIN CERTIFICATE-----\n");
    base64_append(&pem, input->data, input->size);
    buffer_printf(&pem, "\n-----END CERTIFICATE-----");
    return certificates_parse(pem.data, "");
}

bool fuzz_one(struct input *input)
{
    static const struct certificates none;
    const struct certificates one = {&(struct certificate){.der = {(char[]){"\x30\0"}, 2, 0}}, 1};
    SCOPED(certificates_free) struct certificates read = read_as_certificate(input);
    SCOPED_BUFFER struct buffer text = {0};
    SCOPED_BUFFER struct buffer clean = {0};
    SCOPED_BUFFER struct buffer added = {0};
    SCOPED_BUFFER struct buffer removed = {0};
    uint8_t digest[SHA1_SIZE];

    if (read.count > 0)
        certificate_subject_hash(read.items);
    /* The fuzzer could not guess a JKS store's checksum. */
    buffer_append(&text, JKS_PREFIX, sizeof(JKS_PREFIX) - 1);
    buffer_append(&text, input->data, input->size);
    sha1_of(text.data, text.size, digest);
    if (input->size > 0 && *input->data != DER_SEQUENCE)
        buffer_append(&text, digest, sizeof(digest));
    const struct bytes store = {(uint8_t *)text.data + sizeof(JKS_PREFIX) - 1,
                                text.size - (sizeof(JKS_PREFIX) - 1)};

    if (!java_store_edit(store, &none, &clean))
        return read.count > 0;
    require(java_store_edit(store, &one, &added) &&
            java_store_edit(BYTES_OF(added), &none, &removed));
    require(removed.size == clean.size && !memcmp(removed.data, clean.data, clean.size));
    return true;
}

#define SEED(text) (seed_bytes(text, sizeof(text) - 1), seed_end())
#define DATA "\x06\x09\x2a\x86\x48\x86\xf7\x0d\x01\x07\x01"

void fuzz_seed(void)
{
    SEED("\xfe\xed\xfe\xed\0\0\0\2\0\0\0\1\0\0\0\2\0\1a12345678\0\5X.509\0\0\0\2\x30\0");
    SEED("\x30\x2b\2\1\3\x30\x26" DATA "\xa0\x19\4\x17\x30\x15\x30\x13" DATA
         "\xa0\6\4\4\x30\2\x30\0");
    SEED("\x30\x1b\x30\x19\2\1\1\x30\0\x30\0\x30\0\x30\x0e\x31\x0c\x30\x0a\6\3\x55\4\3\x13\3A b");
}
