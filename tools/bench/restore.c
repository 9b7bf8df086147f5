/*
 * Usage: restore GUEST ROUNDS
 * Times the monitor's exec, jail, restore and exit with a trivial guest, in turns with a bare
 * program that makes the same KVM calls: this one again, with no jail, filter or thread. That
 * program is also timed in the jail, which shows how much of the difference is the jail's. It needs
 * a /dev/kvm, but not one that can run Linux.
 */
#include <fcntl.h>
#include <stdio.h>
#include <string.h>
#include <sys/ioctl.h>
#include <sys/mman.h>
#include <sys/wait.h>
#include <unistd.h>

#include "vmm/base/clock.h"
#include "vmm/base/fd.h"
#include "vmm/engine/kvm_host.h"
#include "vmm/engine/monitor.h"
#include "vmm/jail/jail.h"
#include "vmm/monitor/arch.h"
#include "vmm/monitor/snapshot.h"

#define ROUNDS_MAX 10000

static const struct vm_size vm_size = {.memory = 512 * MIB, .disk = MIB, .cpus = 1};
static struct machine machine;

/* The template is of the guest before its first instruction. */
static int save_guest(struct error *err)
{
    const struct monitor_launch launch = monitor_launch_for(MONITOR_TEMPLATE, &vm_size);

    if (machine_create(&machine, &launch.config, err) < 0 || arch_boot(&machine, err) < 0)
        return -1;
    return snapshot_save(&machine, MONITOR_FD_TEMPLATE, err);
}

static int run_bare(struct error *err)
{
    const struct monitor_launch launch = monitor_launch_for(MONITOR_CLONE, &vm_size);

    if (machine_create(&machine, &launch.config, err) < 0 || snapshot_restore(&machine, err) < 0)
        return -1;
    const struct vcpu *vcpu = machine.vcpus;
    while (ioctl(vcpu->fd, KVM_RUN, 0) == 0 && vcpu->run->exit_reason == KVM_EXIT_IO)
        continue;
    if (vcpu->run->exit_reason != KVM_EXIT_SHUTDOWN)
        return fail(err, ERROR_HOST_ERROR, "the guest did not run to its end");
    return 0;
}

/* Runs this program again, with the monitor's descriptors. */
static int run_self(const char *role, const struct monitor_launch *launch, struct error *err)
{
    int status = -1;
    pid_t pid = fork();

    if (pid == 0) {
        for (int fd = MONITOR_FD_KVM; fd < MONITOR_FD_COUNT; fd++)
            dup2(launch->fds[fd], fd);
        execl("/proc/self/exe", "restore", role, NULL);
        _exit(127);
    }
    if (pid < 0 || waitpid(pid, &status, 0) < 0 || status != 0)
        return fail(err, ERROR_HOST_ERROR, "the %s run failed", role);
    return 0;
}

static int run_unjailed(const struct monitor_launch *launch, struct error *err)
{
    return run_self("bare", launch, err);
}

static int run_jailed(const struct monitor_launch *launch, struct error *err)
{
    static const char *const argv[] = {"restore", "bare", NULL};
    const struct jail_spec jail = {.program = "/proc/self/exe",
                                   .argv = argv,
                                   .fds = launch->fds,
                                   .fd_count = MONITOR_FD_COUNT};
    SCOPED_CHILD struct child child = CHILD_NONE;

    if (jail_spawn(&jail, &child, err) < 0)
        return -1;
    return child_wait(&child, NO_DEADLINE) ? fail(err, ERROR_HOST_ERROR, "the jailed run failed")
                                           : 0;
}

static int run_monitor(const struct monitor_launch *launch, struct error *err)
{
    SCOPED_MONITOR struct monitor monitor = MONITOR_NONE;
    struct monitor_ending ending;

    if (monitor_start(&monitor, launch, err) < 0)
        return -1;
    if (!monitor_await(&monitor, clock_now() + 60 * SECOND, &ending) ||
        strcmp(ending.text, ".") != 0)
        return fail(err, ERROR_HOST_ERROR, "the monitor's guest did not run to its end");
    return 0;
}

static const struct {
    const char *name;
    int (*run)(const struct monitor_launch *launch, struct error *err);
} contenders[] = {
    {"a bare program", run_unjailed},
    {"the bare program, in the jail", run_jailed},
    {"the jailed monitor", run_monitor},
};

static int by_value(const void *first, const void *second)
{
    return (*(const int64_t *)first > *(const int64_t *)second) -
           (*(const int64_t *)first < *(const int64_t *)second);
}

static void report(int64_t times[][ROUNDS_MAX], size_t rounds)
{
    printf("\n%-56s%10s%10s%8s\n", "Restoring a trivial guest, exec to exit, in ms", "Median",
           "p99", "Ratio");
    for (size_t i = 0; i < ARRAY_LEN(contenders); i++) {
        qsort(times[i], rounds, sizeof(**times), by_value);
        const int64_t median = times[i][rounds / 2];
        const int64_t yardstick = times[0][rounds / 2];
        const int64_t p99 = times[i][rounds * 99 / 100];
        printf("  %-54s%10.2f%10.2f%8.2f\n", contenders[i].name, (double)median / MILLISECOND,
               (double)p99 / MILLISECOND, (double)median / (double)yardstick);
    }
}

static int measure(const char *guest, size_t rounds, struct error *err)
{
    static int64_t times[ARRAY_LEN(contenders)][ROUNDS_MAX];
    struct monitor_launch launch = monitor_launch_for(MONITOR_CLONE, &vm_size);

    /* Takes up the numbers that run_self() fills. */
    for (int fd = 0; fd < MONITOR_FD_COUNT; fd++)
        launch.fds[fd] = open("/dev/null", O_RDWR | O_CLOEXEC);
    for (int fd = 0; fd < MONITOR_FD_COUNT; fd++)
        launch.fds[fd] = launch.fds[MONITOR_FD_COUNT - 1];
    launch.fds[MONITOR_FD_KERNEL] = open(guest, O_RDONLY | O_CLOEXEC);
    launch.fds[MONITOR_FD_TEMPLATE] = memfd_create("template", MFD_CLOEXEC);
    if (ftruncate(launch.fds[MONITOR_FD_TEMPLATE], (off_t)(vm_size.disk + vm_size.memory)) < 0)
        return fail_errno(err, "cannot make a template");
    launch.fds[MONITOR_FD_KVM] = kvm_host_open(err);
    if (launch.fds[MONITOR_FD_KVM] < 0 || run_self("save", &launch, err) < 0)
        return -1;

    /* The first round is written over. */
    for (size_t round = 0; round <= rounds; round++) {
        for (size_t i = 0; i < ARRAY_LEN(contenders); i++) {
            const int64_t start = clock_now();
            if (contenders[i].run(&launch, err) < 0)
                return -1;
            times[i][round % rounds] = clock_now() - start;
        }
    }
    report(times, rounds);
    return 0;
}

int main(int argc, char **argv)
{
    size_t rounds = argc == 3 ? strtoul(argv[2], NULL, 10) : 0;
    struct error err;
    int status = fail(&err, ERROR_BAD_USAGE, "usage: restore GUEST ROUNDS");

    if (argc == 2)
        status = strcmp(argv[1], "save") != 0 ? run_bare(&err) : save_guest(&err);
    else if (rounds > 0 && rounds <= ROUNDS_MAX)
        status = measure(argv[1], rounds, &err);
    if (status < 0)
        fprintf(stderr, "restore: %s\n", err.message);
    return status < 0;
}
