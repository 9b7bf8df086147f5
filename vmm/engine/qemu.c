/* The qemu engine: a jailed QEMU emulates the machine, and a monitor serves its devices. */
#include "vmm/engine/qemu.h"

#include <inttypes.h>
#include <signal.h>
#include <stdio.h>
#include <string.h>
#include <sys/socket.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "vmm/base/fd.h"
#include "vmm/base/paths.h"
#include "vmm/engine/arch.h"
#include "vmm/engine/internal.h"
#include "vmm/engine/scratch.h"
#include "vmm/engine/snapshot_format.h"
#include "vmm/jail/jail.h"

extern const struct seccomp_filter seccomp_qemu;

/* QEMU's descriptors. The numbers appear in its arguments below. */
enum {
    FD_LOG = 2,
    FD_CONSOLE,
    FD_KERNEL,
    FD_INITRAMFS,
    FD_VHOST_USER, /* a socket for each device, by enum device_index */
    FDS = FD_VHOST_USER + DEVICE_COUNT
};

int qemu_find(char program[PATH_MAX], struct error *err)
{
    char found[PATH_MAX];

    /* Resolve symbolic links: QEMU finds its firmware relative to its own path, and the jail does
     * not contain the links. */
    if (paths_find_program(arch_qemu.program, found) < 0 || !realpath(found, program))
        return fail(err, ERROR_NOT_INSTALLED, "%s is missing: install the %s package",
                    arch_qemu.program, arch_qemu.package);
    return 0;
}

const char *qemu_disk(unsigned position)
{
    static const char *const disks[] = {"vhost-user-blk,chardev=root,num-queues=1",
                                        "vhost-user-blk,chardev=scratch,num-queues=1",
                                        "vhost-user-blk,chardev=volumes,num-queues=1"};

    return disks[arch_qemu.reverses_disks ? ARRAY_LEN(disks) - 1 - position : position];
}

static bool is_emulated(void)
{
    return true;
}

static int check(bool afresh, struct error *err)
{
    char program[PATH_MAX];

    (void)afresh;
    return qemu_find(program, err);
}

static int spawn_qemu(const struct vm_spec *spec, const int fds[FDS], struct child *qemu,
                      struct error *err)
{
    char program[PATH_MAX];
    char command_line[512];
    char ram[96];
    char memory[24];
    char cpus[16];

    if (qemu_find(program, err) < 0)
        return -1;
    arch_emulated_command_line(command_line, sizeof(command_line), spec);
    snprintf(memory, sizeof(memory), "%" PRIu64 "M", spec->vm_size.memory / MIB);
    snprintf(ram, sizeof(ram), "memory-backend-memfd,id=ram,share=on,dump=off,size=%s", memory);
    snprintf(cpus, sizeof(cpus), "%u", spec->vm_size.cpus);

    /* clang-format off */
    const char *const argv[] = {
        program, "-nodefaults", "-no-user-config", "-display", "none", "-no-reboot",
        "-machine", arch_qemu.machine, "-cpu", arch_qemu.cpu, "-smp", cpus,
        "-accel", "tcg,tb-size=128", /* MiB of translated code; the default is 1024 */
        "-m", memory, "-object", ram,
        "-kernel", "/proc/self/fd/4", "-initrd", "/proc/self/fd/5", "-append", command_line,
        "-chardev", "socket,id=console,fd=3", "-serial", "chardev:console",
        "-global", "virtio-mmio.force-legacy=false",
        "-chardev", "socket,id=root,fd=6", "-chardev", "socket,id=scratch,fd=7",
        "-chardev", "socket,id=vsock,fd=8", "-chardev", "socket,id=volumes,fd=9",
        "-device", qemu_disk(0), "-device", qemu_disk(1), "-device", qemu_disk(2),
        "-device", QEMU_VSOCK,
        NULL,
    };
    /* clang-format on */
    /* QEMU finds its modules by a path that starts from its own folder. */
    const char *const readable[] = {program, QEMU_READABLE, NULL};
    const struct jail_spec jail = {
        .program = program,
        .argv = argv,
        .fds = fds,
        .fd_count = FDS,
        .reopened = 1U << FD_KERNEL | 1U << FD_INITRAMFS,
        .readable = readable,
        .filter = &seccomp_qemu,
        .needs_hidden_files = !spec->allow_weak_jail,
        .memory_max = spec->vm_size.memory + QEMU_ADDRESS_SPACE,
        .file_size_max = spec->vm_size.memory,
    };
    if (jail_spawn(&jail, qemu, err) >= 0)
        return 0;
    if (err->code == ERROR_WEAK_JAIL)
        return fail_within(err, "the qemu engine will not run here without --allow-weak-jail");
    return fail_within(err, "cannot start QEMU");
}

/* Makes a socket pair for the console, then one for each device. Each list gets one end. */
static int open_sockets(struct message_fds *for_qemu, struct message_fds *for_monitor,
                        struct error *err)
{
    for (int i = 0; i < 1 + DEVICE_COUNT; i++) {
        int ends[2];

        if (socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, ends) < 0)
            return fail_errno(err, "cannot start QEMU");
        for_qemu->fds[for_qemu->count++] = ends[0];
        for_monitor->fds[for_monitor->count++] = ends[1];
    }
    return 0;
}

int qemu_start_monitor(const struct vm_spec *spec, int scratch, const struct message_fds *sockets,
                       struct monitor *monitor, struct error *err)
{
    struct monitor_launch launch = monitor_launch_for(MONITOR_VHOST_USER, &spec->vm_size);

    launch.fds[MONITOR_FD_ROOT] = spec->root;
    launch.layers = spec->layers;
    launch.fds[MONITOR_FD_SCRATCH] = scratch;
    launch.fds[MONITOR_FD_CONSOLE] = sockets->fds[0];
    for (int i = 0; i < DEVICE_COUNT; i++)
        launch.fds[MONITOR_FD_VHOST_USER + i] = sockets->fds[1 + i];
    launch.config.can_save = spec->can_save;
    if (spec->snapshot && snapshot_hand_over(spec->snapshot, &launch, err) < 0)
        return -1;
    return monitor_start(monitor, &launch, err);
}

static int start(const struct vm_spec *spec, struct vm *vm, struct error *err)
{
    SCOPED_FD int kernel = paths_open_shipped("vmlinux", err);
    SCOPED_FD int initramfs = kernel < 0 ? -1 : paths_open_shipped("initramfs", err);
    SCOPED_FD int scratch = initramfs < 0 ? -1 : scratch_create(spec->vm_size.disk, err);
    SCOPED_MESSAGE_FDS struct message_fds for_qemu = {0};
    SCOPED_MESSAGE_FDS struct message_fds for_monitor = {0};

    if (scratch < 0 || (!spec->snapshot && scratch_format(scratch, spec->vm_size.disk, err) < 0) ||
        open_sockets(&for_qemu, &for_monitor, err) < 0)
        return -1;

    int fds[FDS] = {
        -1,
        -1,
        [FD_LOG] = for_qemu.fds[0],
        [FD_CONSOLE] = for_qemu.fds[0],
        [FD_KERNEL] = kernel,
        [FD_INITRAMFS] = initramfs,
    };
    for (int i = 0; i < DEVICE_COUNT; i++)
        fds[FD_VHOST_USER + i] = for_qemu.fds[1 + i];
    if (spawn_qemu(spec, fds, &vm->emulator, err) < 0)
        return -1;
    return qemu_start_monitor(spec, scratch, &for_monitor, &vm->monitor, err);
}

static int freeze(struct vm *vm, bool frozen, struct error *err)
{
    if (syscall(SYS_pidfd_send_signal, vm->emulator.pidfd, frozen ? SIGSTOP : SIGCONT, NULL, 0) < 0)
        return fail_errno(err, "cannot signal QEMU");
    return 0;
}

const struct engine engine_qemu = {
    .name = "qemu",
    .summary = "software emulation: much slower, and the jail is the only boundary",
    .is_emulated = is_emulated,
    .check = check,
    .start = start,
    .freeze = freeze,
};
