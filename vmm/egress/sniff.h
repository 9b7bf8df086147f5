/*
 * Tells from a client's first bytes whether a web server could take them for TLS or HTTP. One
 * server may host many sites, so the broker checks which site such a client names. Every other
 * protocol passes unread.
 */
#pragma once

#include <stdbool.h>
#include <stddef.h>

enum sniffed {
    SNIFFED_NOTHING_YET,
    SNIFFED_TLS,
    SNIFFED_HTTP,
    SNIFFED_OTHER,
};

/* `data` is all that the client has sent so far. Once there is a verdict, more bytes never change
 * it.
 */
enum sniffed sniff(const char *data, size_t size);
