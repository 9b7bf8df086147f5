/* The vhost-user back end, with the test as QEMU. */
#include "tests/unit/unit.h"

#include <linux/virtio_ring.h>
#include <sys/epoll.h>
#include <sys/eventfd.h>
#include <sys/mman.h>
#include <sys/socket.h>
#include <unistd.h>

#include "virtio/vhost_user.h"
#include "virtio/vsock.h"
#include "vmm/base/fd.h"
#include "vmm/base/message.h"

enum {
    GET_FEATURES = 1,
    SET_MEM_TABLE = 5,
    SET_VRING_NUM = 8,
    SET_VRING_ADDR = 9,
    SET_VRING_BASE = 10,
    GET_VRING_BASE = 11,
    SET_VRING_KICK = 12,
    SET_VRING_CALL = 13,
    GET_CONFIG = 24,
};

#define MEMORY_SIZE MIB
#define IN_QEMU UINT64_C(0x7f0000000000)
#define KICK_TAG 99
#define PAIR(low, high) ((uint64_t)(high) << 32 | (low))

static struct virtio_vsock vsock;
static struct vhost_user vhost;
static struct error err;
static int epoll;
static int qemu;
static int memory;

static int set_up(UNUSED void **state)
{
    int ends[2];

    memset(&vsock, 0, sizeof(vsock));
    epoll = epoll_create1(0);
    memory = memfd_create("ram", 0);
    assert_int_equal(ftruncate(memory, MEMORY_SIZE), 0);
    assert_int_equal(socketpair(AF_UNIX, SOCK_STREAM, 0, ends), 0);
    qemu = ends[0];
    assert_int_equal(virtio_vsock_init(&vsock, &err), 0);
    return vhost_user_init(&vhost, &vsock.device, ends[1], 2 * MEMORY_SIZE, epoll, KICK_TAG, &err);
}

static int tear_down(UNUSED void **state)
{
    vhost_user_destroy(&vhost);
    virtio_vsock_destroy(&vsock);
    close_range((unsigned)epoll, ~0U, 0);
    return 0;
}

static int ask(uint32_t request, int fd, const uint64_t *words, size_t size)
{
    const uint32_t header[] = {request, 1, (uint32_t)size};
    const struct message_fds fds = {.fds = {fd}, .count = fd >= 0};

    assert_int_equal(message_send(qemu, header, sizeof(header), &fds, 0), 0);
    assert_int_equal(fd_write_all(qemu, words, size), 0);
    return vhost_user_serve(&vhost, &err);
}

#define ASK(request, fd, ...)                                                                      \
    ask(request, fd, (uint64_t[]){__VA_ARGS__}, sizeof((uint64_t[]){__VA_ARGS__}))

#define assert_refused(call, words)                                                                \
    do {                                                                                           \
        assert_int_equal(call, -1);                                                                \
        assert_contains(err.message, words);                                                       \
    } while (0)

/* The last eight bytes of a reply. */
static uint64_t answer(void)
{
    char bytes[64];
    uint64_t value;
    ssize_t size = read(qemu, bytes, sizeof(bytes));

    assert_in_range(size, 20, sizeof(bytes));
    memcpy(&value, bytes + size - 8, 8);
    return value;
}

static int start_ring(uint32_t index, uint64_t address, int kick)
{
    assert_int_equal(ASK(SET_MEM_TABLE, memory, 1, 0, MEMORY_SIZE, IN_QEMU, 0), 1);
    assert_int_equal(ASK(SET_VRING_NUM, -1, PAIR(index, 4)), 1);
    assert_int_equal(ASK(SET_VRING_ADDR, -1, index, address, address + 512, address + 256, 0), 1);
    return ASK(SET_VRING_KICK, kick, index);
}

static void qemu_learns_the_features_and_the_cid(UNUSED void **state)
{
    assert_int_equal(ask(GET_FEATURES, -1, NULL, 0), 1);
    assert_int_equal(answer(), PAIR(1U << 30, 1));
    assert_int_equal(ASK(GET_CONFIG, -1, PAIR(0, 8), 0), 1);
    assert_int_equal(answer(), VSOCK_GUEST_CID);
}

static void connections_outlive_a_suspension_but_not_a_reset(UNUSED void **state)
{
    int ends[2];
    char byte;

    assert_int_equal(socketpair(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK, 0, ends), 0);
    assert_int_equal(ASK(SET_VRING_BASE, -1, PAIR(1, 7)), 1);
    assert_int_equal(start_ring(1, IN_QEMU, eventfd(0, 0)), 1);
    assert_true(virtio_vsock_connect(&vsock, ends[0], 1));
    vsock.streams[0].state = VSOCK_OPEN;

    assert_int_equal(ASK(GET_VRING_BASE, -1, 1), 1);
    assert_int_equal(ASK(SET_VRING_BASE, -1, answer()), 1);
    assert_int_equal(read(ends[1], &byte, 1), -1);
    assert_int_equal(ASK(GET_VRING_BASE, -1, 1), 1);
    assert_int_equal(ASK(SET_VRING_BASE, -1, PAIR(1, 0)), 1);
    assert_int_equal(read(ends[1], &byte, 1), 0);
}

static void a_kick_is_served_and_answered_on_the_last_call_descriptor(UNUSED void **state)
{
    const struct vring_desc packet = {.addr = 4096, .len = sizeof(struct virtio_vsock_hdr)};
    const uint16_t available[] = {0, 1, 0};
    int kick = eventfd(0, 0);
    int replaced = eventfd(0, EFD_NONBLOCK);
    int call = eventfd(0, EFD_NONBLOCK);
    struct epoll_event event;
    eventfd_t count;

    assert_int_equal(ASK(SET_VRING_CALL, replaced, 1), 1);
    assert_int_equal(ASK(SET_VRING_CALL, call, 1), 1);
    assert_int_equal(start_ring(1, IN_QEMU, kick), 1);
    assert_int_equal(fd_write_at(memory, &packet, sizeof(packet), 0), 0);
    assert_int_equal(fd_write_at(memory, available, sizeof(available), 256), 0);
    eventfd_write(kick, 1);
    assert_int_equal(epoll_wait(epoll, &event, 1, 0), 1);
    assert_int_equal(event.data.u64, KICK_TAG);
    assert_int_equal(vhost_user_run(&vhost, &err), 0);
    assert_int_equal(eventfd_read(call, &count), 0);
    assert_int_equal(eventfd_read(replaced, &count), -1);

    /* QEMU before 7.2 names a disk's descriptor only after it has started the ring. */
    assert_int_equal(ASK(SET_VRING_CALL, replaced, 1), 1);
    assert_int_equal(eventfd_read(replaced, &count), 0);

    assert_int_equal(ASK(GET_VRING_BASE, -1, 1), 1);
    assert_int_equal(answer(), PAIR(1, 1));
    eventfd_write(kick, 1);
    assert_int_equal(epoll_wait(epoll, &event, 1, 0), 0);
}

static void memory_stays_in_its_window(UNUSED void **state)
{
    assert_refused(ASK(SET_MEM_TABLE, memory, 1, MEMORY_SIZE + 4096, MEMORY_SIZE, 0, 0), "outside");
    assert_refused(ASK(SET_MEM_TABLE, memory, 1, (uint64_t)-4096, 8192, 0, 0), "outside");
    assert_refused(ASK(SET_MEM_TABLE, memory, 2, 0, 4096, 0, 0), "does not match");
    assert_refused(ASK(SET_MEM_TABLE, -1, 9), "does not match");
}

static void rings_are_checked(UNUSED void **state)
{
    assert_refused(start_ring(0, IN_QEMU + MEMORY_SIZE, eventfd(0, 0)), "outside memory");
    assert_refused(start_ring(0, IN_QEMU, -1), "no way to notify");
    assert_refused(ASK(SET_VRING_NUM, -1, PAIR(3, 4)), "does not exist");
}

static void bad_messages_are_refused(UNUSED void **state)
{
    static const uint64_t large[64];

    assert_refused(ASK(GET_CONFIG, -1, PAIR(252, 8), 0), "outside");
    assert_refused(ASK(GET_CONFIG, -1, PAIR(8, UINT32_MAX), 0), "outside");
    assert_refused(ASK(1000, -1, 0), "unknown request");
    assert_refused(ask(GET_FEATURES, -1, large, sizeof(large)), "malformed");
}

static void the_end_of_qemu_is_seen(UNUSED void **state)
{
    close(qemu);
    assert_int_equal(vhost_user_serve(&vhost, &err), 0);
}

#define TEST(name) cmocka_unit_test_setup_teardown(name, set_up, tear_down)

int main(void)
{
    const struct CMUnitTest tests[] = {
        TEST(qemu_learns_the_features_and_the_cid),
        TEST(connections_outlive_a_suspension_but_not_a_reset),
        TEST(a_kick_is_served_and_answered_on_the_last_call_descriptor),
        TEST(memory_stays_in_its_window),
        TEST(rings_are_checked),
        TEST(bad_messages_are_refused),
        TEST(the_end_of_qemu_is_seen),
    };

    return cmocka_run_group_tests(tests, NULL, NULL);
}
