/* child_spawn(): what a child inherits, and how a failed start is reported. */
#include <errno.h>
#include <fcntl.h>
#include <pthread.h>
#include <signal.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#include "tests/unit/unit.h"
#include "vmm/base/child.h"
#include "vmm/base/clock.h"
#include "vmm/base/fd.h"

static const int no_streams[] = {-1, -1, -1};

/* Runs a script, and returns what it printed. */
static const char *output_of(const char *script, struct child_spec spec)
{
    static char text[256];
    SCOPED_FD int output = memfd_create("output", MFD_CLOEXEC);
    const char *const argv[] = {"sh", "-c", script, NULL};
    const int fds[] = {-1, output, -1, STDERR_FILENO};
    struct child child;
    struct error err;

    spec.program = "sh";
    spec.search_path = true;
    spec.argv = argv;
    spec.fds = fds;
    spec.fd_count = ARRAY_LEN(fds);
    assert_int_equal(child_spawn(&spec, &child, &err), 0);
    assert_int_equal(child_wait(&child, NO_DEADLINE), 0);
    assert_true(fd_read_text(AT_FDCWD, fd_path(output).text, text, sizeof(text)) >= 0);
    return text;
}

static void test_child_gets_only_what_the_spec_names(void **state)
{
    SCOPED_FD int inheritable = fcntl(STDERR_FILENO, F_DUPFD, 9);
    const struct child_spec spec = {.env = (const char *const[]){"A=b", NULL}, .folder = "/proc"};

    (void)state;
    assert_string_equal(output_of("echo $A $HOME $PWD; readlink $$/fd/0; ls $$/fd", spec),
                        "b /proc\n/dev/null\n0\n1\n2\n3\n");
}

static void test_signals_and_session_are_reset(void **state)
{
    static const char script[] = "read -r _ _ _ _ _ session _ </proc/$$/stat;"
                                 "echo $((session == $$));"
                                 "exec sed -En 's/^Sig(Blk|Ign):.*(....)/\\2/p' /proc/self/status";
    sigset_t blocked;

    (void)state;
    sigemptyset(&blocked);
    sigaddset(&blocked, SIGUSR1);
    sigprocmask(SIG_BLOCK, &blocked, NULL);
    signal(SIGPIPE, SIG_IGN);
    signal(SIGHUP, SIG_IGN);
    signal(SIGINT, SIG_DFL);
    signal(SIGQUIT, SIG_DFL);
    assert_string_equal(output_of(script, (struct child_spec){0}), "1\n0000\n0000\n");
    assert_string_equal(output_of(script, (struct child_spec){.shares_terminal = true}),
                        "0\n0000\n0001\n");
}

static int refuse(const void *argument)
{
    errno = *(const int *)argument;
    return -1;
}

static void test_failed_start_is_reported(void **state)
{
    struct child_spec spec = {.program = "/no/such/program",
                              .argv = (const char *const[]){"x", NULL},
                              .fds = no_streams,
                              .fd_count = ARRAY_LEN(no_streams)};
    struct child child;
    struct error err;

    (void)state;
    assert_int_equal(child_spawn(&spec, &child, &err), -1);
    assert_string_equal(err.message, "cannot run /no/such/program: No such file or directory");
    assert_int_equal(child.pidfd, -1);
    spec.prepare = refuse;
    spec.argument = &(int){EDOM};
    assert_int_equal(child_spawn(&spec, &child, &err), -1);
    assert_int_equal(errno, EDOM);
}

static struct child spawned;

static void *spawn_and_end(void *spec)
{
    struct error err;

    return child_spawn(spec, &spawned, &err) == 0 ? spec : NULL;
}

static int status_after_thread_ends(bool outlives_parent)
{
    int ends[2];
    pthread_t thread;
    void *started;

    assert_int_equal(pipe2(ends, O_CLOEXEC), 0);
    struct child_spec spec = {.program = "/bin/cat",
                              .argv = (const char *const[]){"cat", NULL},
                              .fds = (const int[]){ends[0], -1, -1},
                              .fd_count = 3,
                              .outlives_parent = outlives_parent};
    assert_int_equal(pthread_create(&thread, NULL, spawn_and_end, &spec), 0);
    assert_int_equal(pthread_join(thread, &started), 0);
    assert_non_null(started);
    const int status = child_wait(&spawned, clock_now() + (outlives_parent ? 0 : 60 * SECOND));
    close(ends[0]);
    close(ends[1]);
    return status >= 0 ? status : child_wait(&spawned, NO_DEADLINE);
}

static void test_child_dies_with_its_thread_unless_asked(void **state)
{
    (void)state;
    assert_int_equal(status_after_thread_ends(false), 128 + SIGKILL);
    assert_int_equal(status_after_thread_ends(true), 0);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(test_child_gets_only_what_the_spec_names),
        cmocka_unit_test(test_signals_and_session_are_reset),
        cmocka_unit_test(test_failed_start_is_reported),
        cmocka_unit_test(test_child_dies_with_its_thread_unless_asked),
    };

    return cmocka_run_group_tests(tests, NULL, NULL);
}
