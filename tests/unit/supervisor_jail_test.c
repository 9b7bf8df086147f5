/* What a supervisor can still do after jail_confine_self(). The confined process makes only raw
 * system calls, since the sanitizers' own would be fatal. */
#include <errno.h>
#include <fcntl.h>
#include <signal.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/socket.h>
#include <sys/syscall.h>
#include <sys/wait.h>
#include <unistd.h>

#include "tests/unit/unit.h"
#include "vmm/base/clock.h"
#include "vmm/jail/jail.h"

#define KILLED (128 + SIGSYS)
#define NOT_CONFINED 255

struct call {
    long number;
    long args[5];
};

static void confine(void)
{
    struct error err;

    if (setrlimit(RLIMIT_CORE, &(struct rlimit){0}) < 0 || jail_confine_self(&err) < 0)
        _exit(NOT_CONFINED);
}

static int status_of(pid_t pid)
{
    int status;

    assert_int_equal(waitpid(pid, &status, 0), pid);
    return WIFSIGNALED(status) ? 128 + WTERMSIG(status) : WEXITSTATUS(status);
}

/* Returns 0, the call's errno, or KILLED. */
static int attempt(struct call call)
{
    const long *args = call.args;
    const pid_t pid = fork();

    if (pid == 0) {
        confine();
        const long result = syscall(call.number, args[0], args[1], args[2], args[3], args[4], 0);
        syscall(SYS_exit_group, result < 0 ? errno : 0);
    }
    return status_of(pid);
}

static void no_file_can_be_opened(UNUSED void **state)
{
    assert_int_equal(attempt((struct call){SYS_openat, {AT_FDCWD, (long)"/dev/null", O_RDONLY}}),
                     EACCES);
    assert_int_equal(attempt((struct call){SYS_openat2, {AT_FDCWD}}), KILLED);
    assert_int_equal(attempt((struct call){SYS_unlinkat, {AT_FDCWD, (long)""}}), KILLED);
}

/* The arguments are such that each call would do nothing if it were let through. */
static void new_processes_code_and_named_sockets_are_fatal(UNUSED void **state)
{
    int ends[2];
    const struct call calls[] = {
        {SYS_clone, {SIGCHLD}},
        {SYS_clone3, {0}},
        {SYS_execve, {(long)""}},
        {SYS_execveat, {-1, (long)""}},
        {SYS_mmap, {0, 4096, PROT_READ | PROT_EXEC, MAP_PRIVATE | MAP_ANONYMOUS, -1}},
        {SYS_mprotect, {0, 0, PROT_EXEC}},
        {SYS_socket, {AF_UNIX, SOCK_STREAM}},
        {SYS_socketpair, {AF_UNIX, SOCK_DGRAM, 0, (long)ends}},
        {SYS_connect, {-1}},
        {SYS_bind, {-1}},
        {SYS_kill, {getpid(), 0}},
        {SYS_pidfd_open, {getpid()}},
        {SYS_ioctl, {-1}},
    };

    for (size_t i = 0; i < ARRAY_LEN(calls); i++)
        assert_int_equal(attempt(calls[i]), KILLED);
    assert_int_equal(attempt((struct call){SYS_socketpair, {AF_UNIX, SOCK_STREAM, 0, (long)ends}}),
                     0);
}

/* The child starts before the confinement, as a monitor does. */
static void it_can_kill_and_reap_its_child(UNUSED void **state)
{
    const pid_t pid = fork();

    if (pid == 0) {
        struct child child = {.pid = fork()};
        if (child.pid == 0) {
            prctl(PR_SET_PDEATHSIG, SIGKILL, 0, 0, 0);
            sleep(30);
            _exit(0);
        }
        child.pidfd = (int)syscall(SYS_pidfd_open, child.pid, 0);
        confine();
        child_kill(&child);
        syscall(SYS_exit_group, child_wait(&child, NO_DEADLINE));
    }
    assert_int_equal(status_of(pid), 128 + SIGKILL);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(no_file_can_be_opened),
        cmocka_unit_test(new_processes_code_and_named_sockets_are_fatal),
        cmocka_unit_test(it_can_kill_and_reap_its_child),
    };

    return cmocka_run_group_tests(tests, NULL, NULL);
}
