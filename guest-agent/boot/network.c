/*
 * The guest's network: loopback alone, set up to look like an ordinary host's. Many programs want
 * an address outside 127.0.0.0/8, and containers need one at which to reach the guest.
 */
#include <arpa/inet.h>
#include <errno.h>
#include <linux/fib_rules.h>
#include <linux/rtnetlink.h>
#include <net/if.h>
#include <string.h>
#include <unistd.h>

#include "guest-agent/boot/boot.h"
#include "vmm/base/buffer.h"
#include "vmm/base/fd.h"
#include "vmm/protocol/relay.h"

#define LOOPBACK_INDEX 1
/* From the range for benchmarks (RFC 2544), which no real network uses. */
#define ADDRESS_4 RELAY_ADDRESS
/* With only an IPv4 address, getaddrinfo()'s AI_ADDRCONFIG would leave out ::1. */
#define ADDRESS_6 "fd6d:6179:666c::1"
#define UDP_TABLE 250
/* After the kernel's own rules, so that any route that a program adds comes first. */
#define UDP_RULE_PRIORITY 32768

static void begin(struct buffer *message, uint16_t type, const void *body, size_t size)
{
    const uint16_t create = type == RTM_SETLINK ? 0 : NLM_F_CREATE;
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

/* Sends the message, and fails with the kernel's answer in errno. */
static int submit(int netlink, struct buffer *message)
{
    const uint32_t length = (uint32_t)message->size;
    struct {
        struct nlmsghdr header;
        struct nlmsgerr outcome;
    } answer;

    memcpy(message->data, &length, sizeof(length));
    if (fd_write_all(netlink, message->data, length) < 0 ||
        read(netlink, &answer, sizeof(answer)) < 0)
        return -1;
    errno = -answer.outcome.error;
    return errno ? -1 : 0;
}

static int bring_up(int netlink)
{
    const struct ifinfomsg link = {
        .ifi_index = LOOPBACK_INDEX, .ifi_flags = IFF_UP, .ifi_change = IFF_UP};
    SCOPED_BUFFER struct buffer message = {0};

    begin(&message, RTM_SETLINK, &link, sizeof(link));
    return submit(netlink, &message);
}

static int add_address(int netlink, uint8_t family, const char *text)
{
    const uint8_t size = family == AF_INET ? sizeof(struct in_addr) : sizeof(struct in6_addr);
    const struct ifaddrmsg about = {.ifa_family = family,
                                    .ifa_prefixlen = (uint8_t)(8 * size),
                                    .ifa_flags = IFA_F_NODAD,
                                    .ifa_index = LOOPBACK_INDEX};
    SCOPED_BUFFER struct buffer message = {0};
    struct in6_addr address;

    inet_pton(family, text, &address);
    begin(&message, RTM_NEWADDR, &about, sizeof(about));
    add_attribute(&message, IFA_LOCAL, &address, size);
    return submit(netlink, &message);
}

/*
 * Programs learn their own address by connecting a UDP socket to some public one, which takes a
 * default route. Loopback drops what is sent by it. The route is for UDP alone, so that TCP to
 * other hosts still fails at once. With iproute2, this would be:
 *
 *     ip route add default dev lo src ADDRESS_4 table UDP_TABLE
 *     ip rule add iif lo ipproto udp table UDP_TABLE priority UDP_RULE_PRIORITY
 */
static int add_udp_route(int netlink)
{
    const struct rtmsg route = {.rtm_family = AF_INET,
                                .rtm_table = UDP_TABLE,
                                .rtm_protocol = RTPROT_BOOT,
                                .rtm_scope = RT_SCOPE_LINK,
                                .rtm_type = RTN_UNICAST};
    const struct fib_rule_hdr rule = {
        .family = AF_INET, .table = UDP_TABLE, .action = FR_ACT_TO_TBL};
    const in_addr_t source = inet_addr(ADDRESS_4);
    SCOPED_BUFFER struct buffer new_route = {0};
    SCOPED_BUFFER struct buffer new_rule = {0};

    begin(&new_route, RTM_NEWROUTE, &route, sizeof(route));
    add_attribute(&new_route, RTA_OIF, &(uint32_t){LOOPBACK_INDEX}, sizeof(uint32_t));
    add_attribute(&new_route, RTA_PREFSRC, &source, sizeof(source));
    begin(&new_rule, RTM_NEWRULE, &rule, sizeof(rule));
    add_attribute(&new_rule, FRA_IIFNAME, "lo", sizeof("lo"));
    add_attribute(&new_rule, FRA_IP_PROTO, &(uint8_t){IPPROTO_UDP}, sizeof(uint8_t));
    add_attribute(&new_rule, FRA_PRIORITY, &(uint32_t){UDP_RULE_PRIORITY}, sizeof(uint32_t));
    return submit(netlink, &new_route) < 0 ? -1 : submit(netlink, &new_rule);
}

int boot_start_network(struct error *err)
{
    SCOPED_FD int netlink = socket(AF_NETLINK, SOCK_RAW | SOCK_CLOEXEC, NETLINK_ROUTE);

    if (netlink < 0 || bring_up(netlink) < 0 || add_address(netlink, AF_INET, ADDRESS_4) < 0 ||
        add_address(netlink, AF_INET6, ADDRESS_6) < 0 || add_udp_route(netlink) < 0)
        return fail_errno(err, "cannot set up loopback");
    return 0;
}
