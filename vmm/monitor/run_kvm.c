#include <errno.h>
#include <fcntl.h>
#include <unistd.h>

#include "vmm/base/fd.h"
#include "vmm/monitor/arch.h"
#include "vmm/monitor/bus.h"
#include "vmm/monitor/dump.h"
#include "vmm/monitor/modes.h"
#include "vmm/monitor/prefetch.h"
#include "vmm/monitor/report.h"
#include "vmm/monitor/snapshot.h"
#include "vmm/monitor/vcpu.h"

/* A guest is frozen once it has been idle for this long. Whatever it has not finished by then,
 * every clone finishes again. */
#define SETTLE_TICKS 10
#define TICK_MS 10

extern const struct seccomp_filter seccomp_monitor;
extern const struct seccomp_filter seccomp_monitor_saving;
extern const struct seccomp_filter seccomp_monitor_restoring;

static int serve_once(struct machine *machine, struct events *events, int timeout,
                      struct error *err)
{
    int count = events_wait(events, timeout, err);

    return count <= 0 ? count : bus_feed_vsock(machine, events, err);
}

static int freeze(struct machine *machine, struct events *events, struct error *err)
{
    for (int idle = 0; idle < SETTLE_TICKS; idle = bus_guest_is_idle(machine) ? idle + 1 : 0) {
        if (serve_once(machine, events, TICK_MS, err) < 0)
            return -1;
    }
    vcpus_pause(machine);
    return 0;
}

static int make_template(struct machine *machine, struct events *events, struct error *err)
{
    if (freeze(machine, events, err) < 0 || snapshot_save(machine, MONITOR_FD_TEMPLATE, err) < 0)
        return -1;
    report_saved();
}

/* A write that the host failed later, in the background, would leave zeros in the snapshot. */
static int await_writeback(int file)
{
    return sync_file_range(file, 0, 0,
                           SYNC_FILE_RANGE_WAIT_BEFORE | SYNC_FILE_RANGE_WRITE |
                               SYNC_FILE_RANGE_WAIT_AFTER);
}

/* Returns 0 if the file could not be written, with the guest running again. */
static int save(struct machine *machine, struct events *events, struct error *err)
{
    SCOPED_FD int file = fd_take(&events->save_to);

    if (freeze(machine, events, err) < 0)
        return -1;
    if (dump_guest(machine, file, err) == 0 && snapshot_save(machine, file, err) == 0 &&
        await_writeback(file) == 0)
        report_saved();
    const int cause = errno;
    if (virtio_block_check(&machine->scratch, err) < 0)
        return -1;
    vcpus_resume(machine);
    return report_outcome(MONITOR_NOT_SAVED, cause, err);
}

static int restore(struct machine *machine, struct error *err)
{
    if (snapshot_restore(machine, err) < 0)
        return -1;
    prefetch(machine);
    return 0;
}

/* Leaves the process jailed, with its vCPUs short of the guest's first instruction. */
static int load(struct machine *machine, struct error *err)
{
    const struct monitor_config *config = machine->config;
    const struct seccomp_filter *filter =
        config->can_save ? &seccomp_monitor_saving : &seccomp_monitor;
    int (*prepare)(struct machine *, struct error *) = arch_boot;

    if (config->mode == MONITOR_CLONE)
        prepare = config->hostile_template ? arch_identify_vcpus : restore;
    if (prepare(machine, err) < 0)
        return -1;
    /* From here on there is no way to another VM. */
    close(MONITOR_FD_KVM);
    if (vcpus_spawn(machine, err) < 0)
        return -1;
    if (!config->hostile_template)
        return report_jailed(filter, err);
    if (report_jailed(&seccomp_monitor_restoring, err) < 0 || restore(machine, err) < 0)
        return -1;
    return seccomp_narrow(filter, machine->process, err);
}

int monitor_run_kvm(const struct monitor_config *config, struct events *events, struct error *err)
{
    static struct machine machine;

    if (machine_create(&machine, config, err) < 0 || load(&machine, err) < 0)
        return -1;
    vcpus_release(&machine);

    if (config->mode == MONITOR_TEMPLATE)
        return make_template(&machine, events, err);
    while (serve_once(&machine, events, -1, err) == 0) {
        if (events->save_to >= 0 && save(&machine, events, err) < 0)
            break;
    }
    return -1;
}
