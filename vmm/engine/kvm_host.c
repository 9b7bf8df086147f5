#include "vmm/engine/kvm_host.h"

#include <errno.h>
#include <fcntl.h>
#include <stdatomic.h>
#include <string.h>
#include <unistd.h>

#include "vmm/base/clock.h"
#include "vmm/base/fd.h"
#include "vmm/base/paths.h"
#include "vmm/base/spawner.h"
#include "vmm/engine/arch.h"
#include "vmm/engine/monitor.h"

#define PROBE_TIME_LIMIT (20 * SECOND)
#define PROBE_PASSED "ok\n"

int kvm_host_open(struct error *err)
{
    int fd = open("/dev/kvm", O_RDWR | O_CLOEXEC);

    if (fd >= 0)
        return fd;
    if (errno == ENOENT || errno == ENODEV || errno == ENXIO)
        return fail(err, ERROR_HOST_ERROR,
                    "there is no /dev/kvm: turn on virtualisation in the firmware, or nested "
                    "virtualisation in a cloud VM; give a container --device /dev/kvm");
    if (errno == EACCES || errno == EPERM)
        return fail(err, ERROR_HOST_ERROR,
                    "this user may not open /dev/kvm: run 'sudo usermod -aG kvm $USER' and log "
                    "in again");
    return fail_errno(err, "cannot open /dev/kvm");
}

int kvm_host_boot_id(char id[BOOT_ID_SIZE], struct error *err)
{
    if (fd_read_text(AT_FDCWD, "/proc/sys/kernel/random/boot_id", id, BOOT_ID_SIZE) <= 0)
        return fail_errno(err, "cannot read the host's boot id");
    return 0;
}

static int run_probe(int kvm, struct error *err)
{
    const struct vm_size vm_size = {.memory = 2 * MIB, .cpus = 1};
    struct monitor_launch launch = monitor_launch_for(MONITOR_BOOT, &vm_size);
    SCOPED_FD int guest = paths_open_shipped("probe", err);
    SCOPED_MONITOR struct monitor monitor = MONITOR_NONE;
    struct monitor_ending ending;

    launch.fds[MONITOR_FD_KVM] = kvm;
    launch.fds[MONITOR_FD_KERNEL] = guest;
    if (guest < 0 || monitor_start(&monitor, &launch, err) < 0)
        return -1;
    if (monitor_await(&monitor, clock_now() + PROBE_TIME_LIMIT, &ending)) {
        if (ending.outcome == MONITOR_GUEST_STOPPED && strcmp(ending.text, PROBE_PASSED) == 0)
            return 0;
        if (ending.outcome == MONITOR_HOST_ERROR || ending.outcome == MONITOR_DIED) {
            monitor_explain(&ending, true, err);
            return -1;
        }
    }
    return fail(err, ERROR_HOST_ERROR,
                "/dev/kvm opens but cannot run Linux, as happens with no %s beneath it: use "
                "bare metal, or a VM with nested virtualisation",
                arch_virtualisation);
}

/* If this fails, the probe just runs again next time. */
static void cache_pass(int state, const char *boot_id)
{
    SCOPED_FD int fd =
        openat(state, KVM_VERDICT_FILE, O_WRONLY | O_CREAT | O_NOFOLLOW | O_CLOEXEC, 0600);

    if (fd >= 0 && fd_write_all(fd, boot_id, strlen(boot_id)) < 0)
        unlinkat(state, KVM_VERDICT_FILE, 0);
}

static int check_here(bool afresh, struct error *err)
{
    SCOPED_FD int kvm = kvm_host_open(err);
    char boot_id[BOOT_ID_SIZE];
    char passed_on[BOOT_ID_SIZE];
    struct error ignored;

    if (kvm < 0 || kvm_host_boot_id(boot_id, err) < 0)
        return -1;
    SCOPED_FD int state = paths_open_state(".", &ignored);
    fd_read_text(state, KVM_VERDICT_FILE, passed_on, sizeof(passed_on));
    if (!afresh && strcmp(passed_on, boot_id) == 0)
        return 0;
    if (run_probe(kvm, err) < 0) {
        unlinkat(state, KVM_VERDICT_FILE, 0);
        return -1;
    }
    cache_pass(state, boot_id);
    return 0;
}

int kvm_host_check(bool afresh, struct error *err)
{
    static atomic_bool passed;

    if (!spawner_is_attached())
        return check_here(afresh, err);
    if (!passed && spawner_call(&SPAWNER_CALL(SPAWNER_PROBE_KVM), err) < 0)
        return -1;
    passed = true;
    return 0;
}
