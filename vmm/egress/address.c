#include "vmm/egress/address.h"

#include <arpa/inet.h>
#include <string.h>

#include "vmm/egress/host.h"

struct range {
    uint8_t start[16];
    unsigned bits;
};

static const struct range refused_ipv4[] = {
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

static const struct range mapped = {{[10] = 0xff, 0xff}, 96};
static const struct range nat64 = {{0, 0x64, 0xff, 0x9b}, 96};
static const struct range six_to_four = {{0x20, 0x02}, 16};
static const struct range teredo = {{0x20, 0x01, 0, 0}, 32};
static const struct range global_unicast = {{0x20}, 3};

static bool is_within(const uint8_t *bytes, const struct range *range)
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
