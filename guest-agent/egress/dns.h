/* DNS messages (RFC 1035), as far as a resolver with no upstream needs them. */
#pragma once

#include <stdbool.h>

#include "vmm/base/macros.h"

#define DNS_PORT 53
#define DNS_HEADER_SIZE 12
#define DNS_NAME_MAX 255
/* The header, the question, and one record that holds a name. */
#define DNS_REPLY_MAX (DNS_HEADER_SIZE + 2 * DNS_NAME_MAX + 16)

enum dns_type {
    DNS_A = 1,
    DNS_PTR = 12,
    DNS_AAAA = 28,
};

enum dns_status {
    DNS_OK,
    DNS_MALFORMED,
    DNS_FAILED,
    DNS_NO_SUCH_NAME,
    DNS_NOT_IMPLEMENTED,
};

struct dns_query {
    enum dns_status status; /* unless this is DNS_OK, it is the answer */
    uint16_t type;
    /* In lower case, with no final dot. A byte that no host name has becomes '?'. */
    char name[DNS_NAME_MAX];

    /* The header and the question, which the reply repeats. */
    uint8_t start[DNS_HEADER_SIZE + DNS_NAME_MAX + 4];
    size_t start_size;
};

struct dns_reply {
    uint8_t data[DNS_REPLY_MAX];
    size_t size;
};

/* Returns false for a message that must get no reply: it has no header, or is itself a reply. */
MUST_CHECK bool dns_parse(const uint8_t *data, size_t size, struct dns_query *query);

/* A reply with no record. */
struct dns_reply dns_reply(const struct dns_query *query, enum dns_status status);
/* A reply with one record of the query's type. `size` is at most DNS_NAME_MAX. */
struct dns_reply dns_reply_with(const struct dns_query *query, const void *value, size_t size);
/* The same, for a record that holds a valid host name. */
struct dns_reply dns_reply_with_name(const struct dns_query *query, const char *name);
