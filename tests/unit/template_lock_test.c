/* Callers that want the same template, when its build fails or its builder is killed. */
#include "tests/unit/unit.h"

#include <fcntl.h>
#include <signal.h>
#include <sys/stat.h>
#include <sys/wait.h>
#include <unistd.h>

#include "vmm/base/fd.h"
#include "vmm/base/lock.h"
#include "vmm/engine/template_lock.h"

#define NAME "digest-000000000000004"
#define WAITERS_BYTE 9

enum {
    TOOK_THE_LOCK,
    SHARED_THE_FAILURE,
    OTHER_FAILURE
};

static char path[32];

static int open_folder(void)
{
    return open(path, O_RDONLY | O_DIRECTORY | O_CLOEXEC);
}

static int make_folder(UNUSED void **state)
{
    strcpy(path, "/tmp/mayfly-test-XXXXXX");
    return mkdtemp(path) ? 0 : -1;
}

/* Fails if any file was left. */
static int remove_folder(UNUSED void **state)
{
    return rmdir(path);
}

/* A process that asks for the lock. If it gets it, it exits or, with `holds`, waits to be killed.
 */
static pid_t start_caller(bool holds)
{
    const pid_t pid = fork();
    struct error err;

    assert_true(pid >= 0);
    if (pid > 0)
        return pid;
    close_range(3, ~0U, 0);
    alarm(60);
    if (template_lock(open_folder(), NAME, &err) < 0)
        _exit(err.code == ERROR_WARM_UP_FAILED && !strcmp(err.message, "the cause")
                  ? SHARED_THE_FAILURE
                  : OTHER_FAILURE);
    if (holds)
        pause();
    _exit(TOOK_THE_LOCK);
}

static void await_lock_on(int folder, uint64_t byte)
{
    for (int tries = 0; !lock_is_held(folder, byte); tries++) {
        assert_true(tries < 60000);
        usleep(1000);
    }
}

static int outcome_of(pid_t pid)
{
    int status;

    assert_int_equal(waitpid(pid, &status, 0), pid);
    return WIFEXITED(status) ? WEXITSTATUS(status) : -1;
}

static void a_waiter_gets_the_failure_and_a_later_caller_builds(UNUSED void **state)
{
    SCOPED_FD int folder = open_folder();
    struct error err;

    assert_int_equal(template_lock(folder, NAME, &err), 0);
    const pid_t waiter = start_caller(false);
    await_lock_on(folder, WAITERS_BYTE);
    template_share_failure(folder, NAME, &(struct error){ERROR_WARM_UP_FAILED, "the cause"});
    const pid_t later = start_caller(false);
    fd_close(&folder);
    assert_int_equal(outcome_of(waiter), SHARED_THE_FAILURE);
    assert_int_equal(outcome_of(later), TOOK_THE_LOCK);
}

static void a_waiter_takes_over_from_a_killed_builder(UNUSED void **state)
{
    SCOPED_FD int folder = open_folder();
    const struct error failure = {ERROR_WARM_UP_FAILED, "the cause"};
    const pid_t builder = start_caller(true);

    await_lock_on(folder, WAITERS_BYTE - 1);
    const pid_t waiter = start_caller(false);
    await_lock_on(folder, WAITERS_BYTE);
    kill(builder, SIGKILL);
    assert_int_equal(outcome_of(builder), -1);
    assert_int_equal(outcome_of(waiter), TOOK_THE_LOCK);

    /* As if it had been killed while it shared a failure. */
    SCOPED_FD int stale = openat(folder, NAME ".failed", O_WRONLY | O_CREAT | O_CLOEXEC, 0600);
    assert_int_equal(fd_write_all(stale, &failure, sizeof(failure)), 0);
    assert_int_equal(outcome_of(start_caller(false)), TOOK_THE_LOCK);
}

static void only_the_files_of_a_live_build_are_kept(UNUSED void **state)
{
    static const char live[] = "digest-000000000000007.partial";
    SCOPED_FD int folder = open_folder();
    struct error err;

    assert_int_equal(template_lock(folder, "digest-000000000000007", &err), 0);
    assert_int_equal(mknodat(folder, live, 0600, 0), 0);
    assert_int_equal(mknodat(folder, "digest-000000000000008.partial", 0600, 0), 0);
    assert_int_equal(outcome_of(start_caller(false)), TOOK_THE_LOCK);
    assert_int_equal(unlinkat(folder, live, 0), 0);
}

#define TEST(name) cmocka_unit_test_setup_teardown(name, make_folder, remove_folder)

int main(void)
{
    const struct CMUnitTest tests[] = {
        TEST(a_waiter_gets_the_failure_and_a_later_caller_builds),
        TEST(a_waiter_takes_over_from_a_killed_builder),
        TEST(only_the_files_of_a_live_build_are_kept),
    };

    return cmocka_run_group_tests(tests, NULL, NULL);
}
