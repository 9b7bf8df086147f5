#include "vmm/egress/sniff.h"

#include <ctype.h>
#include <string.h>

#include "vmm/base/macros.h"

/* The types of TLS record. A server may skip others before the handshake. */
#define TLS_FIRST_TYPE 0x14
#define TLS_LAST_TYPE 0x17
/* Servers may ignore a record's version (RFC 8446, 5.1). Go's takes any below this. */
#define TLS_MAJOR_VERSION_END 0x10
/* No other protocol has a first line this long. */
#define LINE_MAX_SIZE (64 * KIB)
#define HTTP2_PREFACE "PRI * HTTP/2.0\r\n"

/* HTTP/2 without TLS is for services that have a port to themselves, and passes unread. */
static bool is_request_line(const char *line, size_t size)
{
    if (size == strlen(HTTP2_PREFACE) && !memcmp(line, HTTP2_PREFACE, size))
        return false;
    for (size_t i = 1; i + strlen("HTTP/") <= size; i++) {
        if (!strncasecmp(line + i, "HTTP/", strlen("HTTP/")) && isspace((unsigned char)line[i - 1]))
            return true;
    }
    return false;
}

enum sniffed sniff(const char *data, size_t size)
{
    const size_t end = MIN(size, LINE_MAX_SIZE);
    size_t at = 0;

    if (size > 0 && *data >= TLS_FIRST_TYPE && *data <= TLS_LAST_TYPE)
        return size == 1                                        ? SNIFFED_NOTHING_YET
               : (unsigned char)data[1] < TLS_MAJOR_VERSION_END ? SNIFFED_TLS
                                                                : SNIFFED_OTHER;
    /* Servers skip empty lines before a request. A method is printable. */
    while (at < end && isspace((unsigned char)data[at]))
        at++;
    const size_t start = at;
    while (at < end && isgraph((unsigned char)data[at]))
        at++;
    if (at < end && !isspace((unsigned char)data[at]))
        return SNIFFED_OTHER;
    const char *line_end = memchr(data + at, '\n', end - at);
    if (line_end)
        return is_request_line(data + start, (size_t)(line_end + 1 - data) - start) ? SNIFFED_HTTP
                                                                                    : SNIFFED_OTHER;
    return size >= LINE_MAX_SIZE ? SNIFFED_HTTP : SNIFFED_NOTHING_YET;
}
