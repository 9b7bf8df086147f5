/* How an upstream proxy is configured: the scheme of its URL, and the list in no_proxy. */
#pragma once

#include "vmm/egress/host.h"

enum proxy_protocol {
    PROXY_HTTP,
    PROXY_HTTPS, /* HTTP, inside TLS to the proxy */
    PROXY_SOCKS4,
    PROXY_SOCKS5,
};

struct proxy_scheme {
    const char *prefix;
    enum proxy_protocol protocol;
    uint16_t port; /* unless the URL names one */
    bool resolves; /* it is sent names; if not, it gets an address that has been checked */
};

/* NULL if the URL starts with none of them. */
const struct proxy_scheme *proxy_scheme_of(const char *url);

/* Whether the list says to dial `endpoint` directly. An entry that cannot be read is skipped. */
bool no_proxy_covers(const char *list, const struct endpoint *endpoint);
