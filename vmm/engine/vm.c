#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <signal.h>
#include <stdio.h>
#include <string.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "vmm/base/clock.h"
#include "vmm/base/fd.h"
#include "vmm/base/memory.h"
#include "vmm/engine/internal.h"
#include "vmm/engine/snapshot.h"
#include "vmm/jail/jail.h"

/* NOLINTNEXTLINE(misc-redundant-expression): the limits are equal, but are set apart */
_Static_assert(VM_CPUS_MAX <= MONITOR_CPUS_MAX && VM_MEMORY_MAX <= MONITOR_MEMORY_MAX,
               "the monitor takes every shape");

/* How long after a connection ends the monitor may take to say why. */
#define REPORT_GRACE (2 * SECOND)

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

static void open_usage(struct usage_source *source, const struct child *process)
{
    char path[32];

    source->process = process;
    if (process->pidfd < 0)
        return;
    source->has_clock = clock_getcpuclockid(process->pid, &source->clock) == 0;
    snprintf(path, sizeof(path), "/proc/%d/status", process->pid);
    source->status = open(path, O_RDONLY | O_CLOEXEC);
}

/* Also sets `disk_only` for a snapshot that has no memory. */
static int accept_snapshot(const struct engine *engine, const struct vm_spec *spec,
                           struct vm_snapshot *snapshot, struct error *err)
{
    const struct vm_size *wanted = &spec->vm_size;
    struct snapshot_info info;

    if (snapshot_check(snapshot, err) < 0 || snapshot_describe(snapshot->file, &info, err) < 0)
        return -1;
    snapshot->disk_only |= !info.has_memory;
    if (snapshot->disk_only || !info.has_base)
        snapshot->base = -1;
    if (strcmp(info.image_digest, spec->root_digest) != 0 || info.vm_size.disk != wanted->disk ||
        (!snapshot->disk_only &&
         (info.vm_size.memory != wanted->memory || info.vm_size.cpus != wanted->cpus)))
        return fail(err, ERROR_BAD_SNAPSHOT, "the snapshot is of another image or size of VM");
    if (!snapshot->disk_only && !engine->can_save)
        return fail(err, ERROR_INCOMPATIBLE_SNAPSHOT,
                    "the %s engine cannot load the snapshot's memory. " SNAPSHOT_REMEDY,
                    engine->name);
    return 0;
}

struct vm *vm_start(const struct engine *engine, const struct vm_spec *spec, struct error *err)
{
    struct vm_spec rounded = *spec;
    struct vm_snapshot snapshot;

    if (vm_size_check(&spec->vm_size, err) < 0)
        return NULL;
    rounded.vm_size.memory = roundup(spec->vm_size.memory, MIB);
    rounded.vm_size.disk = roundup(spec->vm_size.disk, MIB);
    if (spec->snapshot) {
        snapshot = *spec->snapshot;
        rounded.snapshot = &snapshot;
        if (accept_snapshot(engine, &rounded, &snapshot, err) < 0)
            return NULL;
    }

    SCOPED_VM struct vm *vm = memory_new(1, sizeof(*vm));
    *vm = (struct vm){.engine = engine,
                      .monitor = MONITOR_NONE,
                      .libvirt = LIBVIRT_HELPER_NONE,
                      .libvirt_cleaner = LIBVIRT_HELPER_NONE,
                      .emulator = CHILD_NONE,
                      .usage = {{.status = -1}, {.status = -1}},
                      .vm_size = rounded.vm_size,
                      .can_save = spec->can_save,
                      .base = -1,
                      .start_kind = "cold"};
    if (engine->start(&rounded, vm, err) < 0)
        /* cppcheck-suppress memleak ; it is scoped */
        return NULL;
    /* Under libvirt, QEMU is in the helper's jail, or in none if a daemon started it. */
    const struct child *emulator = vm->confinement.driver ? &vm->libvirt.process : &vm->emulator;
    vm->confinement.jail = vm->monitor.process.jail_layers;
    if (emulator->pidfd >= 0)
        vm->confinement.jail &= emulator->jail_layers;
    open_usage(&vm->usage[0], &vm->monitor.process);
    open_usage(&vm->usage[1], &vm->emulator);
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
    for (size_t i = 0; i < ARRAY_LEN((*vm)->usage); i++)
        fd_close(&(*vm)->usage[i].status);
    fd_close(&(*vm)->base);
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

int vm_connect_socket(struct vm *vm, uint32_t port, int socket, struct error *err)
{
    return monitor_connect_socket(&vm->monitor, port, socket, err);
}

bool vm_explain_stop(struct vm *vm, bool booting, struct error *err)
{
    struct monitor_ending ending;

    if (!monitor_await(&vm->monitor, clock_now() + REPORT_GRACE, &ending))
        return false;
    monitor_explain(&ending, booting, err);
    /* The monitor refuses a machine's state before the guest runs. Later, only a guest says so. */
    if (booting && vm->is_resumed && ending.outcome == MONITOR_INCOMPATIBLE)
        error_set(err, ERROR_INCOMPATIBLE_SNAPSHOT,
                  "the snapshot is from an incompatible processor: %.120s. " SNAPSHOT_REMEDY,
                  ending.text);
    if (booting && vm->is_resumed && ending.outcome == MONITOR_BAD_SNAPSHOT)
        error_set(err, ERROR_BAD_SNAPSHOT,
                  "the snapshot is damaged, in its machine's state, and was left as it "
                  "is. " SNAPSHOT_REMEDY);
    return true;
}

int vm_save_begin(struct vm *vm, int stream, bool disk_only, struct error *err)
{
    const struct monitor_request request = {.type = disk_only ? MONITOR_SAVE_DISK : MONITOR_SAVE};

    if (!vm->can_save || !(disk_only || vm->engine->can_save))
        return fail(err, ERROR_NOT_SUPPORTED, "this VM was not started as one that can be saved");
    if (monitor_request(&vm->monitor, request, stream) < 0)
        return fail_errno(err, "cannot reach the monitor");
    return 0;
}

int vm_save_stream(struct vm *vm, bool disk_only, struct error *err)
{
    int ends[2];

    if (socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, ends) < 0)
        return fail_errno(err, "cannot save the VM");
    SCOPED_FD int ours = ends[0];
    SCOPED_FD int theirs = ends[1];
    return vm_save_begin(vm, theirs, disk_only, err) < 0 ? -1 : fd_take(&ours);
}

int vm_base(const struct vm *vm)
{
    return vm->base;
}

bool vm_pauses_in_place(const struct vm *vm)
{
    return !vm->engine->can_save;
}

int vm_freeze(struct vm *vm, bool frozen, struct error *err)
{
    return vm->engine->freeze ? vm->engine->freeze(vm, frozen, err) : 0;
}

int vm_process(const struct vm *vm, size_t index)
{
    return index == 0 ? vm->monitor.process.pidfd : vm->emulator.pidfd;
}

int vm_attach_volume(struct vm *vm, int file, uint64_t size, bool read_only, struct error *err)
{
    const struct monitor_request request = {.type = MONITOR_VOLUME,
                                            .port = (uint32_t)(size / MIB) |
                                                    (read_only ? MONITOR_VOLUME_READ_ONLY : 0)};

    if (!read_only && jail_allow_file_size(&vm->monitor.process, size, err) < 0)
        return -1;
    if (monitor_request(&vm->monitor, request, file) < 0)
        return fail_errno(err, "cannot reach the monitor");
    return 0;
}

static uint64_t status_size(const char *status, const char *field)
{
    const char *found = strstr(status, field);

    return found ? strtoull(found + strlen(field), NULL, 10) * KIB : 0;
}

/* QEMU and its monitor both map the guest's memory, so the sizes that include it are not added. */
static void add_usage(const struct usage_source *source, struct vm_usage *usage, uint64_t *shared)
{
    const int pidfd = source->process->pidfd;
    char status[4096];

    /* A process id is valid only until the process is reaped, and libvirt may have reaped its
     * QEMU. */
    if (pidfd < 0 || (syscall(SYS_pidfd_send_signal, pidfd, 0, NULL, 0) < 0 && errno == ESRCH))
        return;
    if (source->has_clock)
        usage->cpu_time += MAX(clock_read(source->clock), 0);

    const ssize_t length = pread(source->status, status, sizeof(status) - 1, 0);
    status[MAX(length, 0)] = '\0';
    usage->max_memory = MAX(usage->max_memory, status_size(status, "\nVmHWM:"));
    usage->memory += status_size(status, "\nRssAnon:") + status_size(status, "\nVmSwap:") +
                     status_size(status, "\nVmPTE:");
    *shared = MAX(*shared, status_size(status, "\nRssShmem:"));
}

struct vm_usage vm_usage(struct vm *vm)
{
    struct vm_usage usage = {0};
    uint64_t shared = 0;
    struct stat scratch = {0};

    for (size_t i = 0; i < ARRAY_LEN(vm->usage); i++)
        add_usage(&vm->usage[i], &usage, &shared);
    /* With no QEMU, the only shared memory is a template that is stored on a tmpfs. */
    if (vm->emulator.pidfd >= 0)
        usage.memory += shared;
    /* libc's fstat() makes a call that also takes paths, which a confined supervisor may not. */
    if (vm->monitor.scratch >= 0 && syscall(SYS_fstat, vm->monitor.scratch, &scratch) == 0)
        usage.disk = (uint64_t)scratch.st_blocks * S_BLKSIZE;
    return usage;
}

/* The timers last as long as this process. One whose process has died is never due, and making it
 * fails with EINVAL: the caller learns of that death in its own way. */
int vm_signal_on_cpu_use(struct vm *vm, int signal, int64_t step, struct error *err)
{
    const struct timespec span = {step / SECOND, step % SECOND};

    for (size_t i = 0; i < ARRAY_LEN(vm->usage); i++) {
        struct sigevent event = {.sigev_notify = SIGEV_SIGNAL, .sigev_signo = signal};
        timer_t timer;

        if (!vm->usage[i].has_clock)
            continue;
        if (timer_create(vm->usage[i].clock, &event, &timer) == 0)
            timer_settime(timer, 0, &(struct itimerspec){span, span}, NULL);
        else if (errno != EINVAL)
            return fail_errno(err, "cannot watch the VM's CPU time");
    }
    return 0;
}
