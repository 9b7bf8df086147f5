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

/* A template's guest is frozen once it has been idle for this long. Whatever it has not finished by
 * then, every clone finishes again. */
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

static int make_template(struct machine *machine, struct events *events, struct error *err)
{
    for (int idle = 0; idle < SETTLE_TICKS; idle = bus_guest_is_idle(machine) ? idle + 1 : 0) {
        if (serve_once(machine, events, TICK_MS, err) < 0)
            return -1;
    }
    vcpus_pause(machine);
    if (snapshot_save(machine, MONITOR_FD_TEMPLATE, err) < 0)
        return -1;
    report_saved();
}

/* No event is served meanwhile, so connections and requests just wait. Fails only if the host has
 * lost part of the scratch disk. After any other failure the guest runs on. */
static int save(struct machine *machine, struct events *events, struct error *err)
{
    SCOPED_FD int stream = fd_take(&events->save_to);
    const uint8_t *state;

    vcpus_pause(machine);
    bool sent = dump_disk(&machine->scratch, stream) == 0;
    if (sent && !events->save_disk_only) {
        const ssize_t size = snapshot_capture(machine, &state, err);
        sent = size >= 0 && dump_memory(machine, state, (size_t)size, stream) == 0;
    }
    if (dump_end(&machine->scratch, stream, sent, err) < 0)
        return -1;
    vcpus_resume(machine);
    return 0;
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
