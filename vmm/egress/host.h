/* Hosts in canonical form. Rules, resolvers and logs see only this form. */
#pragma once

#include <stdbool.h>

#include "vmm/base/macros.h"

#define HOST_SIZE 256
#define HTTP_PORT 80
#define HTTPS_PORT 443

struct endpoint {
    char host[HOST_SIZE];
    uint16_t port;
};

/* Writes the canonical form. A name is lower-cased and loses one trailing dot. An address, in any
 * notation and with or without brackets, is written as by inet_ntop(). Anything else is refused. */
MUST_CHECK bool host_parse(const char *text, size_t size, char host[HOST_SIZE]);
/* The same for a rule's host, which may be a name after "*.". */
MUST_CHECK bool host_parse_pattern(const char *text, char pattern[HOST_SIZE]);
/* Whether `pattern` is `host`, or a wildcard that matches it. `host` may be a pattern too. */
bool host_covers(const char *pattern, const char *host);

/* The same for ports. A `wide` of 0 matches 80 and 443. */
static inline bool port_covers(uint16_t wide, uint16_t port)
{
    return wide == port || (wide == 0 && (port == HTTP_PORT || port == HTTPS_PORT));
}

/* Whether a canonical host is localhost, or one of its two addresses. */
bool host_is_localhost(const char *host);

/* HOST[:PORT], with an IPv6 address in brackets. The port is `usual` unless it is named. */
MUST_CHECK bool endpoint_parse(const char *text, size_t size, uint16_t usual,
                               struct endpoint *endpoint);
/* The same, for a pattern. The port is 0 unless it is named. */
MUST_CHECK bool endpoint_parse_pattern(const char *text, struct endpoint *endpoint);
bool endpoint_equals(const struct endpoint *a, const struct endpoint *b);

/* Leaves the port out if it is `usual`. */
struct endpoint_text {
    char text[HOST_SIZE + 8];
};
struct endpoint_text endpoint_format(const struct endpoint *endpoint, uint16_t usual);
