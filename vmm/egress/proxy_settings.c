#include "vmm/egress/proxy_settings.h"

#include <string.h>

#include "vmm/base/memory.h"
#include "vmm/egress/address.h"

#define SOCKS_PORT 1080
#define NO_PROXY_SEPARATORS ", \t\r\n"

/* As in curl, only the SOCKS schemes with a letter leave the name to the proxy. */
static const struct proxy_scheme schemes[] = {
    {"http://", PROXY_HTTP, HTTP_PORT, .resolves = true},
    {"https://", PROXY_HTTPS, HTTPS_PORT, .resolves = true},
    {"socks://", PROXY_SOCKS5, SOCKS_PORT, .resolves = false},
    {"socks5://", PROXY_SOCKS5, SOCKS_PORT, .resolves = false},
    {"socks5h://", PROXY_SOCKS5, SOCKS_PORT, .resolves = true},
    {"socks4://", PROXY_SOCKS4, SOCKS_PORT, .resolves = false},
    {"socks4a://", PROXY_SOCKS4, SOCKS_PORT, .resolves = true},
};

const struct proxy_scheme *proxy_scheme_of(const char *url)
{
    for (size_t i = 0; i < ARRAY_LEN(schemes); i++) {
        if (!strncasecmp(url, schemes[i].prefix, strlen(schemes[i].prefix)))
            return &schemes[i];
    }
    return NULL;
}

/* Whether `host` is an address in the range ADDRESS/BITS. As in curl, a name never is: to find out,
 * it would have to be resolved here, where only the proxy may be able to. */
static bool range_covers(const char *text, const char *host)
{
    struct address_range range;
    struct in6_addr address;

    return address_range_parse(text, &range) && address_parse(host, &address) &&
           address_range_has(&range, &address);
}

/* An entry is "*", a range of addresses, or HOST[:PORT]. A name also matches its subdomains, with
 * or without a leading "." or "*.". */
static bool entry_covers(const char *entry, const struct endpoint *endpoint)
{
    const char *slash = strchr(entry, '/');
    const char *name = entry + strspn(entry, "*.");
    struct endpoint listed = {0};
    char wildcard[2 + HOST_SIZE] = "*.";

    if (!strcmp(entry, "*"))
        return true;
    if (slash)
        return range_covers(entry, endpoint->host);
    /* An IPv6 address with no brackets has colons, but no port. */
    if (!host_parse(name, strlen(name), listed.host) &&
        !endpoint_parse(name, strlen(name), 0, &listed))
        return false;
    memcpy(wildcard + 2, listed.host, HOST_SIZE);
    return (!listed.port || listed.port == endpoint->port) &&
           (!strcmp(listed.host, endpoint->host) || host_covers(wildcard, endpoint->host));
}

bool no_proxy_covers(const char *list, const struct endpoint *endpoint)
{
    while (*(list += strspn(list, NO_PROXY_SEPARATORS))) {
        SCOPED_FREE char *entry = text_copy_n(list, strcspn(list, NO_PROXY_SEPARATORS));
        if (entry_covers(entry, endpoint))
            return true;
        list += strlen(entry);
    }
    return false;
}
