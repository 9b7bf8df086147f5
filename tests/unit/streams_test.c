/* The host's streams, on blocking descriptors whose other end has stalled. */
#include <errno.h>
#include <fcntl.h>
#include <pty.h>
#include <signal.h>
#include <sys/socket.h>
#include <termios.h>
#include <unistd.h>

#include "tests/unit/unit.h"
#include "vmm/sandbox/streams.h"

static struct error err;

static void check_stalled(int reader, int writer)
{
    static char sent[512 * KIB];
    static char received[sizeof(sent)];
    struct output_stream output = {.fd = writer};
    uint64_t seed = 1;

    assert_int_equal(input_stream_read(reader, received, 1), -1);
    assert_int_equal(errno, EAGAIN);

    for (size_t i = 0; i < sizeof(sent); i++)
        sent[i] = (char)next_random(&seed);
    assert_int_equal(output_stream_put(&output, sent, sizeof(sent), &err), 0);
    assert_int_equal(output_stream_write(&output, &err), 0);
    assert_in_range(fifo_size(&output.pending), 1, sizeof(sent) - 1);
    assert_int_equal((fcntl(reader, F_GETFL) | fcntl(writer, F_GETFL)) & O_NONBLOCK, 0);

    for (size_t size = 0; size < sizeof(sent);) {
        const ssize_t count = input_stream_read(reader, received + size, sizeof(sent) - size);
        if (count > 0)
            size += (size_t)count;
        else
            assert_int_equal(output_stream_write(&output, &err), 0);
    }
    assert_memory_equal(received, sent, sizeof(sent));
    output_stream_close(&output);
    close(reader);
    close(writer);
}

static void a_pipe(UNUSED void **state)
{
    int ends[2];

    assert_int_equal(pipe(ends), 0);
    check_stalled(ends[0], ends[1]);
}

static void a_socket(UNUSED void **state)
{
    int ends[2];

    assert_int_equal(socketpair(AF_UNIX, SOCK_STREAM, 0, ends), 0);
    check_stalled(ends[0], ends[1]);
}

static void either_side_of_a_terminal(UNUSED void **state)
{
    struct termios raw = {0};
    int ends[2];

    cfmakeraw(&raw);
    for (int side = 0; side < 2; side++) {
        assert_int_equal(openpty(&ends[0], &ends[1], NULL, &raw, NULL), 0);
        check_stalled(ends[side], ends[!side]);
    }
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_pipe),
        cmocka_unit_test(a_socket),
        cmocka_unit_test(either_side_of_a_terminal),
    };
    sigset_t signals;

    /* As in a thread that blocks signals. A call that hangs ends the test at the alarm. */
    sigfillset(&signals);
    sigdelset(&signals, SIGALRM);
    sigprocmask(SIG_SETMASK, &signals, NULL);
    alarm(120);
    return cmocka_run_group_tests(tests, NULL, NULL);
}
