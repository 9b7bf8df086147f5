#include "vmm/egress/address.h"

#include <arpa/inet.h>
#include <ctype.h>
#include <stdlib.h>
#include <string.h>

#include "vmm/egress/host.h"

static const struct address_range refused_ipv4[] = {
    {{0}, 8},                 /* this network */
    {{10}, 8},                /* RFC 1918 */
    {{100, 64}, 10},          /* carrier NAT, and Alibaba's metadata service */
    {{127}, 8},               /* loopback */
    {{168, 63, 129, 16}, 32}, /* Azure's host */
    {{169, 254}, 16},         /* link-local, and most metadata services */
    {{172, 16}, 12},          /* RFC 1918 */
    {{192, 0, 0}, 24},        /* protocol assignments, and Oracle's metadata service */
    {{192, 168}, 16},         /* RFC 1918 */
    {{198, 18}, 15},          /* benchmarking */
    {{224}, 3},               /* multicast, reserved and broadcast */
};

static const struct address_range mapped = {{[10] = 0xff, 0xff}, 96};
static const struct address_range nat64 = {{0, 0x64, 0xff, 0x9b}, 96};
static const struct address_range six_to_four = {{0x20, 0x02}, 16};
static const struct address_range teredo = {{0x20, 0x01, 0, 0}, 32};
static const struct address_range global_unicast = {{0x20}, 3};

static bool is_within(const uint8_t *bytes, const struct address_range *range)
{
    const unsigned whole = range->bits / 8;
    const unsigned rest = range->bits % 8;

    return !memcmp(bytes, range->start, whole) &&
           (rest == 0 || (bytes[whole] ^ range->start[whole]) >> (8 - rest) == 0);
}

static struct in6_addr map_ipv4(const void *four)
{
    struct in6_addr address = IN6ADDR_ANY_INIT;

    memcpy(address.s6_addr, mapped.start, 12);
    memcpy(address.s6_addr + 12, four, 4);
    return address;
}

bool address_parse(const char *text, struct in6_addr *address)
{
    struct in_addr four;

    if (inet_pton(AF_INET, text, &four) != 1)
        return inet_pton(AF_INET6, text, address) == 1;
    *address = map_ipv4(&four);
    return true;
}

bool address_range_parse(const char *text, struct address_range *range)
{
    const char *slash = strchrnul(text, '/');
    struct in6_addr start;
    char host[HOST_SIZE];
    char *end;

    if (!host_parse(text, (size_t)(slash - text), host) || !address_parse(host, &start))
        return false;
    memcpy(range->start, start.s6_addr, sizeof(range->start));
    range->bits = 128;
    if (!*slash)
        return true;
    const unsigned prefix = strchr(host, ':') ? 0 : mapped.bits;
    const unsigned long bits = strtoul(slash + 1, &end, 10);
    if (!isdigit((unsigned char)slash[1]) || *end || bits > 128 - prefix)
        return false;
    range->bits = prefix + (unsigned)bits;
    return true;
}

bool address_range_has(const struct address_range *range, const struct in6_addr *address)
{
    return is_within(address->s6_addr, range);
}

bool address_range_is_private(const struct address_range *range)
{
    static const struct address_range local_or_multicast = {{0xfc}, 6};
    static const struct address_range loopback = {{[15] = 1}, 128};

    for (size_t i = 0; is_within(range->start, &mapped) && i < ARRAY_LEN(refused_ipv4); i++) {
        if (range->bits >= mapped.bits + refused_ipv4[i].bits &&
            is_within(range->start + 12, &refused_ipv4[i]))
            return true;
    }
    return (range->bits >= local_or_multicast.bits &&
            is_within(range->start, &local_or_multicast)) ||
           (range->bits == loopback.bits && is_within(range->start, &loopback));
}

static bool address_from_socket(const struct sockaddr *socket, struct in6_addr *address)
{
    if (!socket || (socket->sa_family != AF_INET && socket->sa_family != AF_INET6))
        return false;
    *address = socket->sa_family == AF_INET
                   ? map_ipv4(&((const struct sockaddr_in *)socket)->sin_addr)
                   : ((const struct sockaddr_in6 *)socket)->sin6_addr;
    return true;
}

bool address_is_public(const struct in6_addr *address, const struct in6_addr *own, size_t own_count)
{
    const uint8_t *bytes = address->s6_addr;

    for (size_t i = 0; i < own_count; i++) {
        if (IN6_ARE_ADDR_EQUAL(address, &own[i]))
            return false;
    }
    if (is_within(bytes, &nat64) || is_within(bytes, &six_to_four)) {
        const struct in6_addr inner = map_ipv4(bytes + (is_within(bytes, &nat64) ? 12 : 2));
        return address_is_public(&inner, own, own_count);
    }
    if (!is_within(bytes, &mapped))
        return is_within(bytes, &global_unicast) && !is_within(bytes, &teredo);
    for (size_t i = 0; i < ARRAY_LEN(refused_ipv4); i++) {
        if (is_within(bytes + 12, &refused_ipv4[i]))
            return false;
    }
    return true;
}

bool address_is_elsewhere(const struct sockaddr *socket, const struct ifaddrs *interfaces)
{
    struct in6_addr address;
    struct in6_addr own;

    if (!address_from_socket(socket, &address))
        return false;
    for (; interfaces; interfaces = interfaces->ifa_next) {
        if (address_from_socket(interfaces->ifa_addr, &own) &&
            !address_is_public(&address, &own, 1))
            return false;
    }
    return address_is_public(&address, NULL, 0);
}

bool address_is_plainly_private(const char *host)
{
    struct in6_addr address;

    if (address_parse(host, &address))
        return !address_is_public(&address, NULL, 0);
    return !strcmp(host, "localhost") || host_covers("*.localhost", host);
}
