/* The kvm engine: our own monitor runs a private clone of a template. */
#include <fcntl.h>
#include <stdio.h>
#include <unistd.h>

#include "vmm/base/clock.h"
#include "vmm/base/fd.h"
#include "vmm/base/paths.h"
#include "vmm/base/room.h"
#include "vmm/engine/arch.h"
#include "vmm/engine/confined_call.h"
#include "vmm/engine/internal.h"
#include "vmm/engine/kvm_host.h"
#include "vmm/engine/prefetch_profile.h"
#include "vmm/engine/scratch.h"
#include "vmm/engine/snapshot_format.h"
#include "vmm/engine/template.h"

/* A warmed guest gets this long to finish closing its connections, or every clone would. */
#define SETTLE_MICROSECONDS 100000
/* A warm-up keeps its own, shorter deadlines. This one is for a process that no longer does. */
#define WARM_UP_TIME_LIMIT (30 * 60 * SECOND)

static int launch_on_kvm(const struct vm_spec *spec, struct monitor_launch *launch,
                         struct monitor *monitor, struct error *err)
{
    SCOPED_FD int kvm = kvm_host_open(err);
    const bool makes_template = launch->config.mode == MONITOR_TEMPLATE;

    launch->config.wants_page_map = spec->can_save && !launch->config.profile && !makes_template;
    launch->config.can_save = launch->config.wants_page_map || makes_template;
    launch->fds[MONITOR_FD_KVM] = kvm;
    launch->fds[MONITOR_FD_ROOT] = spec->root;
    launch->layers = spec->layers;
    if (kvm < 0 || (spec->snapshot && snapshot_hand_over(spec->snapshot, launch, err) < 0))
        return -1;
    return monitor_start(monitor, launch, err);
}

/* `disk` is the template file in MONITOR_TEMPLATE mode, and otherwise a scratch disk. It is
 * formatted here, unless a snapshot has the file system. */
static int boot(const struct vm_spec *spec, enum monitor_mode mode, int disk,
                struct monitor *monitor, struct error *err)
{
    struct monitor_launch launch = monitor_launch_for(mode, &spec->vm_size);
    SCOPED_FD int kernel = paths_open_shipped("vmlinux", err);
    SCOPED_FD int initramfs = kernel < 0 ? -1 : paths_open_shipped("initramfs", err);
    bool is_template = mode == MONITOR_TEMPLATE;

    if (initramfs < 0 || (!spec->snapshot && scratch_format(disk, spec->vm_size.disk, err) < 0))
        return -1;
    launch.fds[MONITOR_FD_KERNEL] = kernel;
    launch.fds[MONITOR_FD_INITRAMFS] = initramfs;
    launch.fds[is_template ? MONITOR_FD_TEMPLATE : MONITOR_FD_SCRATCH] = disk;
    snprintf(launch.config.command_line, sizeof(launch.config.command_line), "%s%s",
             arch_command_line, is_template ? " mayfly.template=1" : "");
    return launch_on_kvm(spec, &launch, monitor, err);
}

static int start_clone(const struct vm_spec *spec, int template, bool profile,
                       struct monitor *monitor, struct error *err)
{
    struct monitor_launch launch = monitor_launch_for(MONITOR_CLONE, &spec->vm_size);
    SCOPED_FD int scratch = scratch_create(spec->vm_size.disk, err);

    launch.fds[MONITOR_FD_SCRATCH] = scratch;
    launch.fds[MONITOR_FD_TEMPLATE] = template;
    launch.config.hostile_template = spec->snapshot || spec->warm_up;
    launch.config.profile = profile;
    launch.config.awaited_volumes = spec->awaited_volumes;
    launch.config.working_set = spec->expects_python ? WORKING_SET_PYTHON : WORKING_SET_TRUE;
    return scratch < 0 ? -1 : launch_on_kvm(spec, &launch, monitor, err);
}

/* Records the template's prefetch profile. The profiling clone runs the image's code, so like every
 * clone it gets the template read-only. */
static void record_profile(const struct vm_spec *spec, int template)
{
    SCOPED_MONITOR struct monitor clone = MONITOR_NONE;
    SCOPED_FD int reader = open(fd_path(template).text, O_RDONLY | O_CLOEXEC);
    struct error ignored;

    if (reader >= 0 && start_clone(spec, reader, true, &clone, &ignored) == 0)
        prefetch_profile_record(&clone, spec, template);
}

static int build_template(const struct vm_spec *spec, int fd, struct error *err)
{
    SCOPED_MONITOR struct monitor monitor = MONITOR_NONE;
    int64_t limit = vm_boot_time_limit(&spec->vm_size);
    struct monitor_ending ending;

    if (scratch_resize(fd, spec->vm_size.disk + spec->vm_size.memory) < 0)
        return fail_state_write(err, "cannot make a template");
    if (boot(spec, MONITOR_TEMPLATE, fd, &monitor, err) < 0)
        return -1;
    if (!monitor_await(&monitor, clock_now() + limit, &ending))
        return fail(err, ERROR_BOOT_FAILED, "the guest did not boot within %d seconds",
                    (int)(limit / SECOND));
    if (ending.outcome != MONITOR_SAVED) {
        monitor_explain(&ending, true, err);
        return -1;
    }
    record_profile(spec, fd);
    return 0;
}

struct warming {
    struct vm *vm;
    const struct vm_warm_up *warm_up;
};

static int run_warm_up(void *context, struct error *err)
{
    const struct warming *warming = context;

    /* The monitor is not this process's child, and its pidfd has been closed. */
    warming->vm->monitor.process = CHILD_NONE;
    return warming->warm_up->run(warming->vm, warming->warm_up, err);
}

static int build_warm_template(const struct vm_spec *spec, int fd, struct error *err)
{
    const struct vm_spec cold = {.vm_size = spec->vm_size,
                                 .root = spec->root,
                                 .layers = spec->layers,
                                 .cold = true,
                                 .can_save = true};
    SCOPED_VM struct vm *vm = vm_start(&engine_kvm, &cold, err);

    if (!vm)
        return -1;
    struct warming warming = {vm, spec->warm_up};
    const struct confined_call call = {run_warm_up, &warming, vm->monitor.control,
                                       WARM_UP_TIME_LIMIT};
    if (confined_call(&call, err) < 0)
        return -1;
    usleep(SETTLE_MICROSECONDS);
    SCOPED_FD int stream = vm_save_stream(vm, false, err);
    if (stream < 0 || template_receive(stream, fd, &spec->vm_size, err) < 0)
        return -1;
    vm_destroy(&vm);
    record_profile(spec, fd);
    return 0;
}

static int start(const struct vm_spec *spec, struct vm *vm, struct error *err)
{
    if (spec->snapshot ? spec->snapshot->disk_only : spec->cold) {
        SCOPED_FD int scratch = scratch_create(spec->vm_size.disk, err);
        return scratch < 0 ? -1 : boot(spec, MONITOR_BOOT, scratch, &vm->monitor, err);
    }
    vm->start_kind = "snapshot";
    vm->is_resumed = spec->snapshot;
    if (spec->snapshot) {
        const int base = spec->snapshot->base;

        if (base >= 0 && (vm->base = fcntl(base, F_DUPFD_CLOEXEC, 0)) < 0)
            return fail_errno(err, "cannot resume the snapshot");
    } else {
        vm->base = template_open(spec, spec->warm_up ? build_warm_template : build_template, err);
        if (vm->base < 0)
            return -1;
    }
    const int status = start_clone(spec, vm->base, false, &vm->monitor, err);
    if (!spec->can_save)
        fd_close(&vm->base);
    return status;
}

const struct engine engine_kvm = {
    .name = "kvm",
    .summary = "hardware virtualisation; each sandbox starts from a snapshot",
    .can_save = true,
    .check = kvm_host_check,
    .start = start,
};
