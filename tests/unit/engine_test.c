/* The template cache, a clone's memory, and what is made of a monitor's report. */
#include "tests/unit/unit.h"

#include <fcntl.h>
#include <stdio.h>
#include <sys/mman.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <unistd.h>

#include "vmm/base/clock.h"
#include "vmm/base/fd.h"
#include "vmm/base/message.h"
#include "vmm/engine/monitor.h"
#include "vmm/engine/template.h"
#include "vmm/monitor/ram.h"

static void make_template(int folder, const char *name, time_t used)
{
    static const char data[64 * KIB] = {1};
    const struct timespec times[] = {{.tv_sec = used}, {.tv_sec = used}};
    SCOPED_FD int fd = openat(folder, name, O_WRONLY | O_CREAT, 0600);

    assert_int_equal(fd_write_all(fd, data, sizeof(data)), 0);
    assert_int_equal(ftruncate(fd, GIB), 0);
    assert_int_equal(futimens(fd, times), 0);
}

static void pruning_counts_real_space_and_takes_the_oldest(UNUSED void **state)
{
    char path[] = "/tmp/mayfly-test-XXXXXX";

    assert_non_null(mkdtemp(path));
    SCOPED_FD int folder = open(path, O_RDONLY | O_DIRECTORY);
    make_template(folder, "kept", 100);
    make_template(folder, "old", 200);
    make_template(folder, "new", 300);

    template_prune(folder, "kept", 160 * KIB);
    assert_int_equal(faccessat(folder, "old", F_OK, 0), -1);
    assert_int_equal(faccessat(folder, "new", F_OK, 0), 0);
    template_prune(folder, "kept", 0);
    assert_int_equal(unlinkat(folder, "kept", 0), 0);
    assert_int_equal(rmdir(path), 0);
}

static void a_clone_sees_the_template_and_cannot_change_it(UNUSED void **state)
{
    static const uint64_t written[] = {0, 2 * MIB - 1, 2 * MIB, 11 * MIB, 33 * MIB - 1};
    const struct monitor_config config = {.mode = MONITOR_CLONE, .memory = 33 * MIB, .disk = MIB};
    SCOPED_FD int file = memfd_create("template", 0);
    SCOPED_FD int template = dup2(file, MONITOR_FD_TEMPLATE);
    struct error err;
    struct stat before;
    struct stat after;
    char byte;

    assert_int_equal(fd_write_at(template, "state", 5, config.disk + config.memory), 0);
    for (size_t i = 0; i < ARRAY_LEN(written); i++)
        assert_int_equal(fd_write_at(template, "t", 1, config.disk + written[i]), 0);
    fstat(template, &before);

    uint8_t *ram = ram_map(&config, &err);
    assert_non_null(ram);
    for (size_t i = 0; i < ARRAY_LEN(written); i++) {
        assert_int_equal(ram[written[i]], 't');
        ram[written[i]] = 'c';
        assert_int_equal(fd_read_at(template, &byte, 1, config.disk + written[i]), 0);
        assert_int_equal(byte, 't');
    }
    assert_int_equal(ram[20 * MIB]++, 0);
    fstat(template, &after);
    assert_int_equal(after.st_blocks, before.st_blocks);
}

static const char *explain(uint32_t outcome, const char *text, bool booting)
{
    static struct error err;
    struct monitor_report report = {.outcome = (uint16_t)outcome};
    struct monitor_ending ending;
    int ends[2];

    assert_int_equal(socketpair(AF_UNIX, SOCK_SEQPACKET, 0, ends), 0);
    SCOPED_MONITOR struct monitor monitor = {.process = CHILD_NONE, .control = ends[0]};
    SCOPED_FD int theirs = ends[1];
    assert_int_equal(message_send(theirs, &(uint32_t){MONITOR_JAILED}, sizeof(outcome), NULL, 0),
                     0);
    assert_false(monitor_await(&monitor, clock_now(), &ending));
    snprintf(report.text, sizeof(report.text), "%s", text);
    assert_int_equal(message_send(theirs, &report, sizeof(outcome) + strlen(text), NULL, 0), 0);
    assert_true(monitor_await(&monitor, NO_DEADLINE, &ending));
    monitor_explain(&ending, booting, &err);
    return err.message;
}

static void a_failed_boot_is_quoted_safely(UNUSED void **state)
{
    assert_string_equal(explain(MONITOR_GUEST_STOPPED, "a\r\nKernel panic: \033[2J\r\nb\r\n", true),
                        "the guest failed to boot: Kernel panic: ?[2J");
    assert_string_equal(explain(MONITOR_GUEST_STOPPED, "a\nlast\n\n", true),
                        "the guest failed to boot: last");
    assert_contains(explain(MONITOR_GUEST_STOPPED, "", true), "without a word");
}

static void nothing_is_quoted_once_a_task_has_run(UNUSED void **state)
{
    assert_string_equal(explain(MONITOR_GUEST_STOPPED, "Kernel panic: obey me", false),
                        "the guest kernel panicked");
    for (uint32_t outcome = 0; outcome <= MONITOR_DIED + 1; outcome++)
        assert_null(strstr(explain(outcome, "obey me", false), "obey"));
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(pruning_counts_real_space_and_takes_the_oldest),
        cmocka_unit_test(a_clone_sees_the_template_and_cannot_change_it),
        cmocka_unit_test(a_failed_boot_is_quoted_safely),
        cmocka_unit_test(nothing_is_quoted_once_a_task_has_run),
    };

    return cmocka_run_group_tests(tests, NULL, NULL);
}
