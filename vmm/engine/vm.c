#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <stdio.h>
#include <string.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "vmm/base/clock.h"
#include "vmm/base/fd.h"
#include "vmm/base/room.h"
#include "vmm/engine/internal.h"
#include "vmm/engine/scratch.h"

_Static_assert(VM_CPUS_MAX <= MONITOR_CPUS_MAX, "the monitor takes every shape");

/* How long after a connection ends the monitor may take to say why. */
#define REPORT_GRACE (2 * SECOND)
#define SAVE_TIME_LIMIT(size) ((60 + 30 * (int64_t)((size) / GIB)) * SECOND)

int vm_size_check(const struct vm_size *vm_size, struct error *err)
{
    if (vm_size->memory < VM_MEMORY_MIN || vm_size->memory > VM_MEMORY_MAX)
        return fail(err, ERROR_BAD_USAGE, "memory must be from %" PRIu64 "M to %" PRIu64 "G",
                    VM_MEMORY_MIN / MIB, VM_MEMORY_MAX / GIB);
    if (vm_size->disk < VM_DISK_MIN || vm_size->disk > VM_DISK_MAX)
        return fail(err, ERROR_BAD_USAGE, "disk must be from %" PRIu64 "M to %" PRIu64 "G",
                    VM_DISK_MIN / MIB, VM_DISK_MAX / GIB);
    if (vm_size->cpus < 1 || vm_size->cpus > VM_CPUS_MAX)
        return fail(err, ERROR_BAD_USAGE, "cpus must be from 1 to %d", VM_CPUS_MAX);
    return 0;
}

int64_t vm_boot_time_limit(const struct vm_size *vm_size)
{
    return (60 + 5 * (int64_t)vm_size->cpus + 2 * (int64_t)(vm_size->memory / GIB)) * SECOND;
}

struct vm *vm_start(const struct engine *engine, const struct vm_spec *spec, struct error *err)
{
    struct vm_spec rounded = *spec;

    if (vm_size_check(&spec->vm_size, err) < 0)
        return NULL;
    if ((spec->can_save || spec->snapshot) && !engine->can_save) {
        error_set(err, ERROR_NOT_SUPPORTED, "the %s engine cannot save a VM", engine->name);
        return NULL;
    }
    rounded.vm_size.memory = roundup(spec->vm_size.memory, MIB);
    rounded.vm_size.disk = roundup(spec->vm_size.disk, MIB);

    SCOPED_VM struct vm *vm = malloc(sizeof(*vm));
    if (!vm) {
        (void)fail_memory(err);
        return NULL;
    }
    *vm = (struct vm){.engine = engine,
                      .monitor = MONITOR_NONE,
                      .libvirt = LIBVIRT_HELPER_NONE,
                      .emulator = CHILD_NONE,
                      .vm_size = rounded.vm_size,
                      .start_kind = "cold"};
    if (engine->start(&rounded, vm, err) < 0)
        /* cppcheck-suppress memleak ; it is scoped */
        return NULL;
    /* Under libvirt, QEMU is in the helper's jail, or in none if a daemon started it. */
    const struct child *emulator = vm->confinement.driver ? &vm->libvirt.process : &vm->emulator;
    vm->confinement.jail = vm->monitor.process.jail_layers;
    if (emulator->pidfd >= 0)
        vm->confinement.jail &= emulator->jail_layers;
    vm->boot_deadline = clock_now() + vm_boot_time_limit(&rounded.vm_size);
    return TAKE(vm);
}

void vm_kill(struct vm *vm)
{
    /* An engine with its own stop() decides the order in which processes are killed. */
    if (!vm || vm->engine->stop)
        return;
    child_kill(&vm->emulator);
    child_kill(&vm->monitor.process);
}

void vm_destroy(struct vm **vm)
{
    if (!*vm)
        return;
    if ((*vm)->engine->stop)
        (*vm)->engine->stop(*vm);
    child_kill(&(*vm)->emulator);
    monitor_destroy(&(*vm)->monitor);
    child_destroy(&(*vm)->emulator);
    free(TAKE(*vm));
}

const char *vm_start_kind(const struct vm *vm)
{
    return vm->start_kind;
}

const struct confinement *vm_confinement(const struct vm *vm)
{
    return &vm->confinement;
}

int64_t vm_boot_deadline(const struct vm *vm)
{
    return vm->boot_deadline;
}

int vm_connect(struct vm *vm, uint32_t port, struct error *err)
{
    return monitor_connect(&vm->monitor, port, err);
}

bool vm_explain_stop(struct vm *vm, bool booting, struct error *err)
{
    struct monitor_ending ending;

    if (!monitor_await(&vm->monitor, clock_now() + REPORT_GRACE, &ending))
        return false;
    monitor_explain(&ending, booting, err);
    return true;
}

static int fail_not_saved(int cause, struct error *err)
{
    errno = cause;
    room_set_error(err, "cannot write a snapshot");
    err->code = ERROR_NOT_SAVED;
    return -1;
}

int vm_save_to(struct vm *vm, int file, struct error *err)
{
    const uint64_t size = vm->vm_size.disk + vm->vm_size.memory;
    struct monitor_ending ending;

    if (scratch_resize(file, size) < 0)
        return fail_not_saved(errno, err);
    if (monitor_ask_to_save(&vm->monitor, file, err) < 0)
        return -1;
    if (!monitor_await(&vm->monitor, clock_now() + SAVE_TIME_LIMIT(size), &ending))
        return fail(err, ERROR_VM_FAILED, "the VM took too long to be saved");
    if (ending.outcome == MONITOR_NOT_SAVED)
        return fail_not_saved(ending.cause, err);
    /* Whatever it reported, kill the monitor now, so that it cannot write to the file again. */
    monitor_destroy(&vm->monitor);
    /* The monitor has flushed the file, by a call that does nothing on overlayfs and FUSE. */
    if (ending.outcome == MONITOR_SAVED)
        return fdatasync(file) < 0 ? fail_state_write(err, "cannot write a snapshot") : 0;
    monitor_explain(&ending, false, err);
    return -1;
}

int vm_save(struct vm *vm, struct error *err)
{
    SCOPED_FD int file = scratch_create(0, err);
    SCOPED_FD int reader = file < 0 ? -1 : open(fd_path(file).text, O_RDONLY | O_CLOEXEC);

    if (reader < 0)
        return fail_not_saved(errno, err);
    return vm_save_to(vm, file, err) < 0 ? -1 : fd_take(&reader);
}

static void add_usage(const struct child *child, struct vm_usage *usage)
{
    char path[32];
    char status[4096];
    clockid_t clock;

    /* A process id is valid only until the process is reaped, and libvirt may have reaped its
     * QEMU. */
    if (child->pidfd < 0 ||
        (syscall(SYS_pidfd_send_signal, child->pidfd, 0, NULL, 0) < 0 && errno == ESRCH))
        return;
    if (clock_getcpuclockid(child->pid, &clock) == 0)
        usage->cpu_time += MAX(clock_read(clock), 0);

    snprintf(path, sizeof(path), "/proc/%d/status", child->pid);
    fd_read_text(AT_FDCWD, path, status, sizeof(status));
    const char *peak = strstr(status, "\nVmHWM:");
    /* Not a sum: QEMU and its monitor both map the guest's memory. */
    if (peak)
        usage->max_memory = MAX(usage->max_memory, strtoull(peak + 7, NULL, 10) * KIB);
}

struct vm_usage vm_usage(struct vm *vm)
{
    struct vm_usage usage = {0};

    add_usage(&vm->monitor.process, &usage);
    add_usage(&vm->emulator, &usage);
    return usage;
}
