/* The vsock device between a fake guest and the host's ends of socket pairs. */
#include "tests/unit/unit.h"

#include <errno.h>
#include <signal.h>
#include <sys/epoll.h>
#include <sys/resource.h>
#include <sys/socket.h>
#include <unistd.h>

#include "tests/unit/driver.h"
#include "virtio/vsock.h"

enum {
    TO_GUEST,
    FROM_GUEST
};

#define OP(name) VIRTIO_VSOCK_OP_##name
#define PORT 7
#define HEADER_SIZE sizeof(struct virtio_vsock_hdr)
#define SLOT_SIZE 4096U
#define OUTGOING DRIVER_REGION_SIZE

static struct driver driver;
static struct virtio_vsock vsock;
static int epoll;

/* One connection, as the host and the guest know it. */
struct link {
    int host;
    uint32_t host_port;
    uint32_t window;
    uint32_t consumed;
};

struct packet {
    struct virtio_vsock_hdr header;
    char data[SLOT_SIZE];
};

static void offer_slot(void)
{
    uint64_t address = DRIVER_BUFFERS + driver.queues[TO_GUEST].next_descriptor * SLOT_SIZE;

    driver_offer(&driver, TO_GUEST, &(struct driver_buffer){address, SLOT_SIZE, true}, 1);
}

/* What the monitor's loop does. */
static void pump(void)
{
    struct epoll_event events[VSOCK_STREAMS_MAX];
    int count = epoll_wait(epoll, events, VSOCK_STREAMS_MAX, 0);

    for (int i = 0; i < count; i++)
        virtio_vsock_notice(&vsock, events[i].data.u32, events[i].events);
    assert_true(virtio_mmio_run(&driver.mmio, &driver.err) >= 0);
}

static bool guest_receive(struct packet *packet)
{
    struct vring_used_elem used;

    pump();
    *packet = (struct packet){0};
    if (!driver_take_used(&driver, TO_GUEST, &used))
        return false;
    const char *slot = driver_at(&driver, DRIVER_BUFFERS + used.id * SLOT_SIZE);
    memcpy(&packet->header, slot, HEADER_SIZE);
    assert_int_equal(used.len, HEADER_SIZE + packet->header.len);
    assert_int_equal(packet->header.dst_cid, VSOCK_GUEST_CID);
    memcpy(packet->data, slot + HEADER_SIZE, packet->header.len);
    offer_slot();
    return true;
}

static struct packet expect(uint16_t op)
{
    struct packet packet;

    assert_true(guest_receive(&packet));
    assert_int_equal(packet.header.op, op);
    return packet;
}

static void expect_nothing(void)
{
    struct packet packet;

    assert_false(guest_receive(&packet));
}

static struct virtio_vsock_hdr header_for(const struct link *link, uint16_t op)
{
    return (struct virtio_vsock_hdr){
        .src_cid = VSOCK_GUEST_CID,
        .dst_cid = VSOCK_HOST_CID,
        .src_port = PORT,
        .dst_port = link->host_port,
        .type = VIRTIO_VSOCK_TYPE_STREAM,
        .op = op,
        .buf_alloc = link->window,
        .fwd_cnt = link->consumed,
    };
}

static int send_packet(struct virtio_vsock_hdr header, const void *data, uint32_t size)
{
    const struct driver_buffer buffers[] = {{OUTGOING, HEADER_SIZE, false},
                                            {OUTGOING + 64, size, false}};

    memcpy(driver_at(&driver, OUTGOING), &header, HEADER_SIZE);
    memcpy(driver_at(&driver, OUTGOING + 64), data, size);
    driver_offer(&driver, FROM_GUEST, buffers, 2);
    return MIN(driver_notify(&driver, FROM_GUEST), 0);
}

static void guest_send(const struct link *link, uint16_t op, uint32_t flags)
{
    struct virtio_vsock_hdr header = header_for(link, op);

    header.flags = flags;
    assert_int_equal(send_packet(header, "", 0), 0);
}

static void guest_write(const struct link *link, const void *data, uint32_t size)
{
    struct virtio_vsock_hdr header = header_for(link, OP(RW));

    header.len = size;
    assert_int_equal(send_packet(header, data, size), 0);
}

/* The socket's buffer is as small as can be, so that the backlog comes into use. */
static int host_dial(void)
{
    const int smallest = 1;
    int ends[2];

    assert_int_equal(socketpair(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK, 0, ends), 0);
    setsockopt(ends[1], SOL_SOCKET, SO_SNDBUF, &smallest, sizeof(smallest));
    uint32_t port = virtio_vsock_connect(&vsock, ends[1], PORT);
    struct epoll_event event = {EPOLLIN | EPOLLOUT | EPOLLET, {.u32 = port}};
    if (port != 0)
        assert_int_equal(epoll_ctl(epoll, EPOLL_CTL_ADD, ends[1], &event), 0);
    return ends[0];
}

static struct link dial(uint32_t window)
{
    struct link link = {.host = host_dial(), .window = window};

    link.host_port = expect(OP(REQUEST)).header.src_port;
    return link;
}

static struct link establish(uint32_t window)
{
    struct link link = dial(window);

    guest_send(&link, OP(RESPONSE), 0);
    return link;
}

static void assert_host_reads(const struct link *link, const char *text)
{
    char bytes[64] = "";

    assert_int_equal(read(link->host, bytes, sizeof(bytes) - 1), strlen(text));
    assert_string_equal(bytes, text);
}

static void start_driver(void)
{
    driver_start(&driver);
    for (unsigned i = 0; i < DRIVER_QUEUE_SIZE; i++)
        offer_slot();
}

static int set_up(UNUSED void **state)
{
    signal(SIGPIPE, SIG_IGN);
    memset(&vsock, 0, sizeof(vsock));
    epoll = epoll_create1(0);
    assert_int_equal(virtio_vsock_init(&vsock, &driver.err), 0);
    driver_attach(&driver, &vsock.device);
    start_driver();
    vsock.guest_ready = true;
    return 0;
}

static int tear_down(UNUSED void **state)
{
    virtio_vsock_destroy(&vsock);
    driver_detach(&driver);
    close_range((unsigned)epoll, ~0U, 0);
    return 0;
}

static void connections_wait_for_the_guests_dial(UNUSED void **state)
{
    vsock.guest_ready = false;
    host_dial();
    start_driver();
    expect_nothing();
    guest_send(&(struct link){.host_port = 1}, OP(REQUEST), 0);
    assert_int_equal(expect(OP(RST)).header.src_port, 1);
    assert_int_equal(expect(OP(REQUEST)).header.dst_port, PORT);
}

static void a_refusal_ends_the_hosts_socket(UNUSED void **state)
{
    struct link link = dial(100);

    guest_send(&link, OP(RST), 0);
    expect_nothing();
    assert_host_reads(&link, "");
    assert_true(virtio_vsock_is_idle(&vsock));
}

static void the_guests_credit_is_honoured(UNUSED void **state)
{
    struct link link = establish(4);

    assert_int_equal(write(link.host, "abcdef", 6), 6);
    assert_memory_equal(expect(OP(RW)).data, "abcd", 5);
    expect_nothing();
    link.consumed = 100; /* more than was ever sent */
    guest_send(&link, OP(CREDIT_UPDATE), 0);
    expect_nothing();
    link.consumed = 1;
    guest_send(&link, OP(CREDIT_UPDATE), 0);
    assert_memory_equal(expect(OP(RW)).data, "e", 2);
    guest_send(&link, OP(CREDIT_REQUEST), 0);
    assert_int_equal(expect(OP(CREDIT_UPDATE)).header.buf_alloc, VSOCK_CREDIT);
}

static void the_host_can_half_close(UNUSED void **state)
{
    struct link link = establish(100);

    assert_int_equal(write(link.host, "last", 4), 4);
    shutdown(link.host, SHUT_WR);
    assert_int_equal(expect(OP(RW)).header.len, 4);
    assert_int_equal(expect(OP(SHUTDOWN)).header.flags, VIRTIO_VSOCK_SHUTDOWN_SEND);
    guest_write(&link, "reply", 5);
    assert_host_reads(&link, "reply");
    guest_send(&link, OP(SHUTDOWN), VIRTIO_VSOCK_SHUTDOWN_SEND);
    assert_host_reads(&link, "");
    assert_int_equal(expect(OP(SHUTDOWN)).header.flags, 3);
    assert_true(virtio_vsock_is_idle(&vsock));
}

static void the_guest_can_half_close(UNUSED void **state)
{
    struct link link = establish(100);

    guest_send(&link, OP(SHUTDOWN), VIRTIO_VSOCK_SHUTDOWN_SEND);
    assert_host_reads(&link, "");
    assert_int_equal(write(link.host, "more", 4), 4);
    assert_memory_equal(expect(OP(RW)).data, "more", 5);
    guest_write(&link, "x", 1);
    expect(OP(RST));
}

static void a_closed_hosts_last_bytes_arrive(UNUSED void **state)
{
    struct link link = establish(2);

    assert_int_equal(write(link.host, "abc", 3), 3);
    close(link.host);
    assert_memory_equal(expect(OP(RW)).data, "ab", 3);
    assert_int_equal(expect(OP(SHUTDOWN)).header.flags, VIRTIO_VSOCK_SHUTDOWN_RCV);
    link.consumed = 2;
    guest_send(&link, OP(CREDIT_UPDATE), 0);
    assert_memory_equal(expect(OP(RW)).data, "c", 2);
    assert_int_equal(expect(OP(SHUTDOWN)).header.flags, 3);
    assert_true(virtio_vsock_is_idle(&vsock));
}

static size_t drain_host(const struct link *link)
{
    char bytes[4096];
    size_t total = 0;

    for (ssize_t count; pump(), (count = read(link->host, bytes, sizeof(bytes))) != 0;) {
        assert_true(count > 0);
        total += (size_t)count;
    }
    return total;
}

static void a_closed_guests_last_bytes_arrive(UNUSED void **state)
{
    static const char bytes[VSOCK_CREDIT];
    struct link link = establish(VSOCK_CREDIT);

    guest_write(&link, bytes, sizeof(bytes));
    guest_send(&link, OP(SHUTDOWN), 3);
    expect(OP(RST));
    assert_false(virtio_vsock_is_idle(&vsock));
    assert_int_equal(drain_host(&link), sizeof(bytes));
    assert_true(virtio_vsock_is_idle(&vsock));
}

static void sending_past_the_credit_resets(UNUSED void **state)
{
    static const char bytes[VSOCK_CREDIT];
    struct link link = establish(VSOCK_CREDIT);

    guest_write(&link, bytes, sizeof(bytes));
    guest_write(&link, bytes, sizeof(bytes));
    expect(OP(RST));
    assert_int_equal(drain_host(&link), sizeof(bytes));
}

/* A guest that obeys its credit, and a host that reads in fits, across the counters' wrap. */
static void a_long_stream_arrives_whole(UNUSED void **state)
{
    struct link link = establish(VSOCK_CREDIT);
    struct vsock_stream *stream = &vsock.streams[0];
    uint32_t first = stream->received = stream->forwarded = stream->reported = UINT32_MAX - 300000;
    uint32_t sent = first, read_so_far = first, acknowledged = first;
    uint8_t bytes[40000];
    struct packet packet;
    uint64_t seed = 5;

    for (unsigned round = 0; read_so_far - first < 2 * MIB; round++) {
        uint32_t wanted = (uint32_t)(next_random(&seed) % sizeof(bytes));
        uint32_t size = MIN(wanted, (uint32_t)VSOCK_CREDIT - (sent - acknowledged));

        for (uint32_t i = 0; i < size; i++)
            bytes[i] = (uint8_t)(sent++ % 251);
        guest_write(&link, bytes, size);
        ssize_t count = read(link.host, bytes, 1 + next_random(&seed) % (sizeof(bytes) - 1));
        for (ssize_t i = 0; i < count; i++)
            assert_true(bytes[i] == read_so_far++ % 251);
        while (guest_receive(&packet)) {
            assert_int_equal(packet.header.op, OP(CREDIT_UPDATE));
            acknowledged = packet.header.fwd_cnt;
        }
        assert_in_range(round, 0, 10000);
    }
}

static void connections_are_limited_and_kept_apart(UNUSED void **state)
{
    static struct link links[VSOCK_STREAMS_MAX];
    struct rlimit files;

    /* Each connection takes two descriptors. */
    assert_int_equal(getrlimit(RLIMIT_NOFILE, &files), 0);
    files.rlim_cur = files.rlim_max;
    assert_int_equal(setrlimit(RLIMIT_NOFILE, &files), 0);
    for (size_t i = 0; i < ARRAY_LEN(links); i++)
        links[i] = establish(100);
    assert_host_reads(&(struct link){.host = host_dial()}, "");
    guest_write(&links[200], "mine", 4);
    assert_host_reads(&links[200], "mine");
    assert_true(read(links[199].host, &(char){0}, 1) < 0 && errno == EAGAIN);

    /* A later slot has less credit. */
    static const char bytes[VSOCK_SMALL_CREDIT + 1];
    guest_write(&links[VSOCK_FULL_CREDIT_SLOTS], bytes, sizeof(bytes));
    assert_int_equal(expect(OP(RST)).header.src_port, links[VSOCK_FULL_CREDIT_SLOTS].host_port);

    /* A slot comes back under a new port, which its old packets do not reach. */
    guest_send(&links[3], OP(RST), 0);
    struct link fresh = establish(100);
    guest_write(&links[3], "stale", 5);
    assert_int_equal(expect(OP(RST)).header.src_port, links[3].host_port);
    guest_write(&fresh, "fresh", 5);
    assert_host_reads(&fresh, "fresh");
    virtio_vsock_notice(&vsock, links[3].host_port, EPOLLHUP);
    expect_nothing();
}

static void a_busy_connection_starves_no_other(UNUSED void **state)
{
    static const char bytes[100000];
    struct link busy = establish(sizeof(bytes));
    struct link quiet = establish(100);

    assert_int_equal(write(busy.host, bytes, sizeof(bytes)), sizeof(bytes));
    assert_int_equal(write(quiet.host, "x", 1), 1);
    uint32_t first = expect(OP(RW)).header.src_port;
    uint32_t second = expect(OP(RW)).header.src_port;
    assert_true(first == quiet.host_port || second == quiet.host_port);
}

static void illegal_packets_reset_the_connection(UNUSED void **state)
{
    static const uint16_t when_open[] = {OP(INVALID), OP(REQUEST), OP(RESPONSE), 99};
    struct link link = dial(100);

    guest_write(&link, "early", 5);
    expect(OP(RST));
    assert_host_reads(&link, "");
    for (size_t i = 0; i < ARRAY_LEN(when_open); i++) {
        link = establish(100);
        guest_send(&link, when_open[i], 0);
        expect(OP(RST));
        assert_host_reads(&link, "");
    }
}

static void only_the_host_can_be_addressed(UNUSED void **state)
{
    struct link link = establish(100);
    struct virtio_vsock_hdr header = header_for(&link, OP(RST));

    header.dst_cid = 4;
    assert_int_equal(send_packet(header, "", 0), 0);
    expect_nothing();
    assert_false(virtio_vsock_is_idle(&vsock));
}

static void unanswered_resets_are_bounded(UNUSED void **state)
{
    for (uint32_t port = 0; port < 4 * VSOCK_RESETS_MAX; port++)
        guest_send(&(struct link){.host_port = port}, OP(REQUEST), 0);
    assert_int_equal(vsock.reset_count, VSOCK_RESETS_MAX);
}

static void a_packet_shorter_than_it_says_is_refused(UNUSED void **state)
{
    struct link link = establish(100);
    struct virtio_vsock_hdr header = header_for(&link, OP(RW));

    header.len = 5;
    assert_fault(&driver, send_packet(header, "four", 4), "shorter");
}

static void a_tiny_receive_buffer_is_refused(UNUSED void **state)
{
    driver.queues[TO_GUEST].ring.desc[0].len = HEADER_SIZE;
    host_dial();
    assert_fault(&driver, driver_notify(&driver, TO_GUEST), "too small");
}

static void a_device_reset_ends_connections(UNUSED void **state)
{
    struct link link = establish(100);

    start_driver();
    assert_host_reads(&link, "");
}

static void a_save_leaves_connections_and_a_restore_resets_them(UNUSED void **state)
{
    struct link link = establish(100);
    struct virtio_vsock_state saved;

    assert_int_equal(write(link.host, "in", 2), 2);
    virtio_vsock_save(&vsock, &saved);
    assert_string_equal(expect(OP(RW)).data, "in");
    guest_write(&link, "out", 3);
    assert_host_reads(&link, "out");

    start_driver();
    vsock.opened = 0;
    virtio_vsock_restore(&vsock, &saved);
    host_dial();
    const struct virtio_vsock_hdr reset = expect(OP(RST)).header;
    assert_int_equal(reset.src_port, link.host_port);
    assert_int_equal(reset.dst_port, PORT);
    assert_int_not_equal(expect(OP(REQUEST)).header.src_port, link.host_port);

    saved.reset_count = UINT32_MAX;
    virtio_vsock_restore(&vsock, &saved);
    assert_int_equal(vsock.reset_count, VSOCK_RESETS_MAX);
}

#define TEST(name) cmocka_unit_test_setup_teardown(name, set_up, tear_down)

int main(void)
{
    const struct CMUnitTest tests[] = {
        TEST(connections_wait_for_the_guests_dial),
        TEST(a_refusal_ends_the_hosts_socket),
        TEST(the_guests_credit_is_honoured),
        TEST(the_host_can_half_close),
        TEST(the_guest_can_half_close),
        TEST(a_closed_hosts_last_bytes_arrive),
        TEST(a_closed_guests_last_bytes_arrive),
        TEST(sending_past_the_credit_resets),
        TEST(a_long_stream_arrives_whole),
        TEST(connections_are_limited_and_kept_apart),
        TEST(a_busy_connection_starves_no_other),
        TEST(illegal_packets_reset_the_connection),
        TEST(only_the_host_can_be_addressed),
        TEST(unanswered_resets_are_bounded),
        TEST(a_packet_shorter_than_it_says_is_refused),
        TEST(a_tiny_receive_buffer_is_refused),
        TEST(a_device_reset_ends_connections),
        TEST(a_save_leaves_connections_and_a_restore_resets_them),
    };

    return cmocka_run_group_tests(tests, NULL, NULL);
}
