#include "guest-agent/boot/network.h"

#include <arpa/inet.h>
#include <errno.h>
#include <linux/fib_rules.h>
#include <linux/rtnetlink.h>
#include <net/if.h>
#include <string.h>
#include <unistd.h>

#include "vmm/base/buffer.h"
#include "vmm/base/fd.h"
#include "vmm/protocol/relay.h"

#define LOOPBACK_INDEX 1
/* With only an IPv4 address, getaddrinfo()'s AI_ADDRCONFIG would leave out ::1. */
#define ADDRESS_6 "fd6d:6179:666c::1"
#define UDP_TABLE 250
/* After the kernel's own rules, so that any route that a program adds comes first. */
#define UDP_RULE_PRIORITY 32768

static void begin(struct buffer *message, uint16_t type, const void *body, size_t size)
{
    const uint16_t create = type == RTM_SETLINK ? 0 : NLM_F_CREATE | NLM_F_EXCL;
    const struct nlmsghdr header = {.nlmsg_type = type,
                                    .nlmsg_flags = NLM_F_REQUEST | NLM_F_ACK | create};

    buffer_append(message, &header, sizeof(header));
    buffer_append(message, body, size);
}

static void add_attribute(struct buffer *message, uint16_t type, const void *value, size_t size)
{
    const struct rtattr header = {.rta_len = (uint16_t)RTA_LENGTH(size), .rta_type = type};

    buffer_append(message, &header, sizeof(header));
    buffer_append(message, value, size);
    buffer_append(message, "\0\0\0", RTA_ALIGN(size) - size);
}

/* Sends the message, and fails with the kernel's answer in errno. What exists already is fine. */
static int submit(struct buffer *message)
{
    SCOPED_FD int netlink = socket(AF_NETLINK, SOCK_RAW | SOCK_CLOEXEC, NETLINK_ROUTE);
    const uint32_t length = (uint32_t)message->size;
    struct {
        struct nlmsghdr header;
        struct nlmsgerr outcome;
    } answer;

    memcpy(message->data, &length, sizeof(length));
    if (netlink < 0 || fd_write_all(netlink, message->data, length) < 0 ||
        read(netlink, &answer, sizeof(answer)) < 0)
        return -1;
    errno = -answer.outcome.error;
    return errno && errno != EEXIST ? -1 : 0;
}

static int bring_up(void)
{
    const struct ifinfomsg link = {
        .ifi_index = LOOPBACK_INDEX, .ifi_flags = IFF_UP, .ifi_change = IFF_UP};
    SCOPED_BUFFER struct buffer message = {0};

    begin(&message, RTM_SETLINK, &link, sizeof(link));
    return submit(&message);
}

struct ip_address network_parse_address(const char *text)
{
    struct ip_address address = {0};

    if (inet_pton(AF_INET, text, &address.bytes) == 1)
        return (struct ip_address){AF_INET, sizeof(struct in_addr), address.bytes};
    if (inet_pton(AF_INET6, text, &address.bytes) == 1)
        return (struct ip_address){AF_INET6, sizeof(struct in6_addr), address.bytes};
    return address;
}

int network_add_address(const char *text, uint8_t bits)
{
    const struct ip_address address = network_parse_address(text);
    const struct ifaddrmsg about = {.ifa_family = address.family,
                                    .ifa_prefixlen = bits,
                                    .ifa_flags = IFA_F_NODAD,
                                    .ifa_index = LOOPBACK_INDEX};
    SCOPED_BUFFER struct buffer message = {0};

    begin(&message, RTM_NEWADDR, &about, sizeof(about));
    add_attribute(&message, IFA_LOCAL, &address.bytes, address.size);
    return submit(&message);
}

int network_add_local_route(const struct ip_address *address)
{
    const struct rtmsg route = {.rtm_family = address->family,
                                .rtm_dst_len = (uint8_t)(8 * address->size),
                                .rtm_table = RT_TABLE_LOCAL,
                                .rtm_protocol = RTPROT_STATIC,
                                .rtm_scope = RT_SCOPE_HOST,
                                .rtm_type = RTN_LOCAL};
    SCOPED_BUFFER struct buffer message = {0};

    begin(&message, RTM_NEWROUTE, &route, sizeof(route));
    add_attribute(&message, RTA_DST, &address->bytes, address->size);
    add_attribute(&message, RTA_OIF, &(uint32_t){LOOPBACK_INDEX}, sizeof(uint32_t));
    return submit(&message);
}

/*
 * Programs learn their own address by connecting a UDP socket to some public one, which takes a
 * default route. Loopback drops what is sent by it. The route is for UDP alone, so that TCP to
 * other hosts still fails at once. With iproute2, this would be:
 *
 *     ip route add default dev lo src RELAY_ADDRESS table UDP_TABLE
 *     ip rule add iif lo ipproto udp table UDP_TABLE priority UDP_RULE_PRIORITY
 */
static int add_udp_route(void)
{
    const struct rtmsg route = {.rtm_family = AF_INET,
                                .rtm_table = UDP_TABLE,
                                .rtm_protocol = RTPROT_BOOT,
                                .rtm_scope = RT_SCOPE_LINK,
                                .rtm_type = RTN_UNICAST};
    const struct fib_rule_hdr rule = {
        .family = AF_INET, .table = UDP_TABLE, .action = FR_ACT_TO_TBL};
    const in_addr_t source = inet_addr(RELAY_ADDRESS);
    SCOPED_BUFFER struct buffer new_route = {0};
    SCOPED_BUFFER struct buffer new_rule = {0};

    begin(&new_route, RTM_NEWROUTE, &route, sizeof(route));
    add_attribute(&new_route, RTA_OIF, &(uint32_t){LOOPBACK_INDEX}, sizeof(uint32_t));
    add_attribute(&new_route, RTA_PREFSRC, &source, sizeof(source));
    begin(&new_rule, RTM_NEWRULE, &rule, sizeof(rule));
    add_attribute(&new_rule, FRA_IIFNAME, "lo", sizeof("lo"));
    add_attribute(&new_rule, FRA_IP_PROTO, &(uint8_t){IPPROTO_UDP}, sizeof(uint8_t));
    add_attribute(&new_rule, FRA_PRIORITY, &(uint32_t){UDP_RULE_PRIORITY}, sizeof(uint32_t));
    return submit(&new_route) < 0 ? -1 : submit(&new_rule);
}

int network_start(struct error *err)
{
    if (bring_up() < 0 || network_add_address(RELAY_ADDRESS, 32) < 0 ||
        network_add_address(ADDRESS_6, 128) < 0 || add_udp_route() < 0)
        return fail_errno(err, "cannot set up loopback");
    return 0;
}
