#include "guest-agent/egress/steering.h"

#include <arpa/inet.h>
#include <errno.h>
#include <fcntl.h>
#include <linux/bpf.h>
#include <netinet/tcp.h>
#include <string.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "guest-agent/boot/network.h"
#include "guest-agent/egress/dns.h"
#include "vmm/base/fd.h"
#include "vmm/protocol/relay.h"

#define TARGETS_MAX 65536

/* A key of the map of targets, in which the longest prefix wins. The other family's address is 0.
 */
struct target {
    uint32_t bits;
    uint32_t protocol;
    struct in_addr four;
    struct in6_addr six;
    uint32_t port;
};
#define BITS_BEFORE(member) (8 * (offsetof(struct target, member) - sizeof(uint32_t)))
#define ALL_BITS (BITS_BEFORE(port) + 32)

/* The kernel wants every byte that a command does not use to be 0. An initialiser of a union does
 * not promise that. */
#define CALL_BPF(command, ...)                                                                     \
    __extension__({                                                                                \
        union bpf_attr a;                                                                          \
        memset(&a, 0, sizeof(a));                                                                  \
        __VA_ARGS__;                                                                               \
        (int)syscall(SYS_bpf, command, &a, sizeof(a));                                             \
    })

static int map_create(uint32_t type, uint32_t key_size, uint32_t count, uint32_t flags)
{
    return CALL_BPF(BPF_MAP_CREATE, a.map_type = type, a.key_size = key_size,
                    a.value_size = sizeof(uint32_t), a.max_entries = count, a.map_flags = flags);
}

static int map_set(int map, const void *key, uint32_t value)
{
    return CALL_BPF(BPF_MAP_UPDATE_ELEM, a.map_fd = (uint32_t)map, a.key = (uintptr_t)key,
                    a.value = (uintptr_t)&value);
}

/* clang-format off */
#define MOVE(to, from) {BPF_ALU64 | BPF_MOV | BPF_X, to, from, 0, 0}
#define SET(to, number) {BPF_ALU64 | BPF_MOV | BPF_K, to, 0, 0, number}
#define SET_MAP(to, fd) {BPF_LD | BPF_DW | BPF_IMM, to, BPF_PSEUDO_MAP_FD, 0, fd}, {0}
#define CALL(helper) {BPF_JMP | BPF_CALL, 0, 0, 0, BPF_FUNC_##helper}
#define SKIP_IF_NULL(count) {BPF_JMP | BPF_JEQ | BPF_K, BPF_REG_0, 0, count, 0}
/* The key is on the stack, below register 10. */
#define IN_KEY(member) ((int)offsetof(struct target, member) - (int)sizeof(struct target))
#define COPY(member, field)                                                                        \
    {BPF_LDX | BPF_MEM | BPF_W, BPF_REG_2, BPF_REG_1, offsetof(struct bpf_sk_lookup, field), 0},   \
    {BPF_STX | BPF_MEM | BPF_W, BPF_REG_10, BPF_REG_2, IN_KEY(member), 0}

static int load_program(int targets, int sockets)
{
    const struct bpf_insn code[] = {
        MOVE(BPF_REG_6, BPF_REG_1),
        /* The packet's destination becomes a key. */
        {BPF_ST | BPF_MEM | BPF_W, BPF_REG_10, 0, IN_KEY(bits), ALL_BITS},
        COPY(protocol, protocol),
        COPY(four, local_ip4),
        COPY(six.s6_addr32[0], local_ip6[0]),
        COPY(six.s6_addr32[1], local_ip6[1]),
        COPY(six.s6_addr32[2], local_ip6[2]),
        COPY(six.s6_addr32[3], local_ip6[3]),
        COPY(port, local_port),
        /* index = targets[key] */
        SET_MAP(BPF_REG_1, targets),
        MOVE(BPF_REG_2, BPF_REG_10),
        {BPF_ALU64 | BPF_ADD, BPF_REG_2, 0, 0, IN_KEY(bits)},
        CALL(map_lookup_elem),
        SKIP_IF_NULL(12),
        /* socket = sockets[index] */
        SET_MAP(BPF_REG_1, sockets),
        MOVE(BPF_REG_2, BPF_REG_0),
        CALL(map_lookup_elem),
        SKIP_IF_NULL(7),
        /* The packet goes to that socket. */
        MOVE(BPF_REG_7, BPF_REG_0),
        MOVE(BPF_REG_1, BPF_REG_6),
        MOVE(BPF_REG_2, BPF_REG_7),
        SET(BPF_REG_3, 0),
        CALL(sk_assign),
        MOVE(BPF_REG_1, BPF_REG_7),
        CALL(sk_release),
        /* Both skips lead here. If no socket was chosen, the kernel looks for one as usual. */
        SET(BPF_REG_0, SK_PASS),
        {BPF_JMP | BPF_EXIT, 0, 0, 0, 0},
    };
    /* clang-format on */

    return CALL_BPF(BPF_PROG_LOAD, a.prog_type = BPF_PROG_TYPE_SK_LOOKUP,
                    a.expected_attach_type = BPF_SK_LOOKUP, a.insns = (uintptr_t)code,
                    a.insn_cnt = ARRAY_LEN(code), a.license = (uintptr_t) "");
}

/* The link's descriptor stays open, since closing it detaches the program. */
static int attach_program(int targets, int sockets)
{
    SCOPED_FD int network = open("/proc/self/ns/net", O_RDONLY | O_CLOEXEC);
    SCOPED_FD int program = network < 0 ? -1 : load_program(targets, sockets);

    return program < 0 ? -1
                       : CALL_BPF(BPF_LINK_CREATE, a.link_create.prog_fd = (uint32_t)program,
                                  a.link_create.target_fd = (uint32_t)network,
                                  a.link_create.attach_type = BPF_SK_LOOKUP);
}

/* Each socket needs some port of its own. The first is also where clients find the proxy. */
static int open_socket(enum steered which)
{
    const bool is_tcp = which != STEERED_DNS_UDP;
    SCOPED_FD int fd =
        socket(AF_INET6, (is_tcp ? SOCK_STREAM : SOCK_DGRAM) | SOCK_NONBLOCK | SOCK_CLOEXEC, 0);
    const struct sockaddr_in6 address = {.sin6_family = AF_INET6,
                                         .sin6_port = htons((uint16_t)(RELAY_PROXY_PORT + which)),
                                         .sin6_addr =
                                             network_parse_address("::ffff:" RELAY_ADDRESS).bytes};
    const int on = 1;

    if (fd < 0 || setsockopt(fd, SOL_SOCKET, SO_REUSEADDR, &on, sizeof(on)) < 0 ||
        setsockopt(fd, IPPROTO_IPV6, IPV6_V6ONLY, &(int){0}, sizeof(int)) < 0 ||
        (is_tcp && setsockopt(fd, IPPROTO_TCP, TCP_NODELAY, &on, sizeof(on)) < 0) ||
        bind(fd, &address, sizeof(address)) < 0 || (is_tcp && listen(fd, SOMAXCONN) < 0))
        return -1;
    return fd_take(&fd);
}

static int add_own_targets(int targets)
{
    const struct in_addr own = {inet_addr(RELAY_ADDRESS)};
    const struct {
        struct target target;
        enum steered socket;
    } entries[] = {
        {{BITS_BEFORE(four) + RELAY_NETWORK_BITS, IPPROTO_TCP, .four = own}, STEERED_HOSTS},
        /* No socket: RELAY_ADDRESS is one of the guest's own, and no name's. */
        {{BITS_BEFORE(port), IPPROTO_TCP, .four = own}, STEERED_COUNT},
        {{ALL_BITS, IPPROTO_TCP, own, .port = DNS_PORT}, STEERED_DNS_TCP},
        {{ALL_BITS, IPPROTO_UDP, own, .port = DNS_PORT}, STEERED_DNS_UDP},
    };

    for (size_t i = 0; i < ARRAY_LEN(entries); i++) {
        if (map_set(targets, &entries[i].target, entries[i].socket) < 0)
            return -1;
    }
    return 0;
}

int steering_open(struct steering *steering, struct error *err)
{
    if (network_add_address(RELAY_ADDRESS, RELAY_NETWORK_BITS) < 0)
        return fail_errno(err, "cannot give the guest the address " RELAY_ADDRESS);

    /* It stays open: the kernel empties a map of sockets when its last descriptor is closed. */
    const int sockets = map_create(BPF_MAP_TYPE_SOCKMAP, sizeof(uint32_t), STEERED_COUNT, 0);
    steering->targets =
        map_create(BPF_MAP_TYPE_LPM_TRIE, sizeof(struct target), TARGETS_MAX, BPF_F_NO_PREALLOC);
    if (sockets < 0 || steering->targets < 0 || add_own_targets(steering->targets) < 0)
        return fail_errno(err, "cannot make the relay's BPF maps");
    for (uint32_t i = 0; i < STEERED_COUNT; i++) {
        steering->sockets[i] = open_socket(i);
        if (steering->sockets[i] < 0 || map_set(sockets, &i, (uint32_t)steering->sockets[i]) < 0)
            return fail_errno(err, "cannot listen on port %u", RELAY_PROXY_PORT + i);
    }
    return attach_program(steering->targets, sockets) < 0
               ? fail_errno(err, "cannot load the relay's BPF program")
               : 0;
}

bool steering_has(const struct steering *steering, const struct in6_addr *address)
{
    struct target target = {ALL_BITS, .protocol = IPPROTO_TCP};
    uint32_t index = STEERED_COUNT;

    if (IN6_IS_ADDR_V4MAPPED(address))
        target.four.s_addr = address->s6_addr32[3];
    else
        target.six = *address;
    return CALL_BPF(BPF_MAP_LOOKUP_ELEM, a.map_fd = (uint32_t)steering->targets,
                    a.key = (uintptr_t)&target, a.value = (uintptr_t)&index) == 0 &&
           index == STEERED_HOSTS;
}

int steering_add(const struct steering *steering, const char *text, struct error *err)
{
    const struct ip_address address = network_parse_address(text);
    struct target target = {BITS_BEFORE(port), .protocol = IPPROTO_TCP};

    memcpy(address.family == AF_INET ? (void *)&target.four : &target.six, &address.bytes,
           address.size);
    if (network_add_local_route(&address) < 0 ||
        map_set(steering->targets, &target, STEERED_HOSTS) < 0)
        return fail_errno(err, "cannot route %s to the relay", text);
    return 0;
}
