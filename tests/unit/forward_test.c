/* Copying between sockets, with peers that read, write and half-close in a random order. */
#include "tests/unit/unit.h"

#include <sys/socket.h>
#include <unistd.h>

#include "vmm/base/forward.h"

struct peer {
    int fd;
    size_t total; /* that it will write */
    size_t written;
    size_t read;
    bool has_shut;
    bool saw_end;
};

static struct forwarder forwarder;
static struct forward forward;
static struct peer peers[2];

static void begin(void)
{
    int ends[2][2];

    for (size_t i = 0; i < 2; i++) {
        assert_int_equal(socketpair(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK, 0, ends[i]), 0);
        peers[i] = (struct peer){.fd = ends[i][0]};
    }
    forward = FORWARD_BETWEEN(ends[0][1], ends[1][1]);
    forwarder_add(&forwarder, &forward);
    assert_int_equal(forwarder_watch(&forwarder, &forward), 0);
}

/* Serves one event. Returns false if there was none. */
static bool serve(void)
{
    short revents[2];

    if (!forwarder_next(&forwarder, revents))
        return false;
    if (forward_move(&forward, revents))
        assert_int_equal(forwarder_watch(&forwarder, &forward), 0);
    else
        forwarder_remove(&forwarder, &forward);
    return true;
}

/* An event that is never used up would make the owner's loop spin. */
static void settle(void)
{
    for (int rounds = 0; serve(); rounds++)
        assert_in_range(rounds, 0, 100);
}

static void write_some(struct peer *peer, size_t size)
{
    static unsigned char bytes[100000];

    size = MIN(MIN(size, sizeof(bytes)), peer->total - peer->written);
    for (size_t i = 0; i < size; i++)
        bytes[i] = (unsigned char)((peer->written + i) % 251);
    const ssize_t sent = send(peer->fd, bytes, size, MSG_NOSIGNAL);
    peer->written += (size_t)MAX(sent, 0);
    if (peer->written == peer->total && !peer->has_shut)
        peer->has_shut = shutdown(peer->fd, SHUT_WR) == 0;
}

static void read_some(struct peer *peer, size_t size)
{
    static unsigned char bytes[100000];
    const ssize_t got = read(peer->fd, bytes, MIN(size, sizeof(bytes)));

    for (ssize_t i = 0; i < got; i++)
        assert_true(bytes[i] == peer->read++ % 251);
    peer->saw_end |= got == 0;
}

static void every_byte_and_both_ends_arrive(UNUSED void **state)
{
    for (unsigned seed = 1; seed <= 20; seed++) {
        unsigned random = seed;

        begin();
        peers[0].total = (size_t)rand_r(&random) % (seed % 2 ? MIB : 3);
        peers[1].total = (size_t)rand_r(&random) % (seed % 3 ? MIB : 3);
        for (int step = 0; !peers[0].saw_end || !peers[1].saw_end; step++) {
            struct peer *peer = &peers[rand_r(&random) % 2];
            const size_t size = 1 + (size_t)rand_r(&random) % 100000;

            assert_in_range(step, 0, 100000);
            (rand_r(&random) % 4 ? write_some : read_some)(peer, size);
            settle();
        }
        assert_int_equal(peers[0].read, peers[1].total);
        assert_int_equal(peers[1].read, peers[0].total);
        assert_int_equal(forwarder.count, 0);
        close(peers[0].fd);
        close(peers[1].fd);
    }
}

static void a_writer_that_has_closed_loses_nothing_to_a_slow_reader(UNUSED void **state)
{
    begin();
    peers[0].total = SIZE_MAX;
    for (int i = 0; i < 50; i++) {
        write_some(&peers[0], SIZE_MAX);
        settle();
    }
    assert_in_range(fifo_size(&forward.sides[0].unsent), 1, 64 * KIB);
    close(peers[0].fd);
    for (int i = 0; i < 1000 && !peers[1].saw_end; i++) {
        settle();
        read_some(&peers[1], SIZE_MAX);
    }
    assert_int_equal(peers[1].read, peers[0].written);
    /* The other peer is still open, but nobody is left to hear it. */
    settle();
    assert_int_equal(forwarder.count, 0);
    close(peers[1].fd);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(every_byte_and_both_ends_arrive),
        cmocka_unit_test(a_writer_that_has_closed_loses_nothing_to_a_slow_reader),
    };

    forwarder = FORWARDER_NONE;
    return cmocka_run_group_tests(tests, NULL, NULL);
}
