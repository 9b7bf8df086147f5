/* The monitor: one jailed process for one VM, started by the supervisor. See control.h. */
#include <fcntl.h>
#include <signal.h>
#include <stdio.h>
#include <sys/prctl.h>
#include <sys/socket.h>
#include <unistd.h>

#include "vmm/base/message.h"
#include "vmm/monitor/events.h"
#include "vmm/monitor/modes.h"
#include "vmm/monitor/page_map.h"
#include "vmm/monitor/report.h"
#include "vmm/monitor/saved.h"

/* What a VM has unless its ports are busy. Room for more would cost every VM kernel memory. */
#define USUAL_CONNECTIONS 264

static int check_config(struct monitor_config *config, struct error *err)
{
    config->command_line[sizeof(config->command_line) - 1] = '\0';
    if (config->mode > MONITOR_VHOST_USER || config->cpus < 1 || config->cpus > MONITOR_CPUS_MAX ||
        config->memory == 0 || config->memory % MIB || config->disk % MIB ||
        config->memory > MONITOR_MEMORY_MAX || config->disk > 1024 * GIB)
        return fail(err, ERROR_HOST_ERROR, "the monitor was given a bad configuration");
    return 0;
}

static int prepare_process(const struct monitor_config *config, struct error *err)
{
    /* Growing the descriptor table stalls for tens of milliseconds once there are threads. */
    close(fcntl(0, F_DUPFD_CLOEXEC, MONITOR_FD_COUNT + MONITOR_CPUS_MAX + USUAL_CONNECTIONS));
    /* The write fails instead, which closes a connection or is reported. */
    signal(SIGPIPE, SIG_IGN);
    signal(SIGXFSZ, SIG_IGN);
    /* Keeps the guest's memory out of core dumps, and from the user's other processes. A profiling
     * clone is exempt: it holds no user data, and its supervisor must read its page map. */
    if (prctl(PR_SET_DUMPABLE, config->profile != 0, 0, 0, 0) < 0 ||
        prctl(PR_SET_NAME, "mayfly-monitor") < 0)
        return fail_errno(err, "cannot protect the monitor's memory");
    return 0;
}

int main(void)
{
    static struct monitor_config config;
    struct events events;
    struct error err;

    if (message_receive(MONITOR_FD_CONTROL, &config, sizeof(config), NULL, MSG_DONTWAIT) !=
        sizeof(config)) {
        fputs("mayfly-monitor is started by mayfly, not by hand\n", stderr);
        return 125;
    }
    if (check_config(&config, &err) < 0 || (config.wants_page_map && page_map_receive(&err) < 0) ||
        prepare_process(&config, &err) < 0 || saved_open(&config, &err) < 0 ||
        events_open(&events, &err) < 0)
        report_error(&err);
    if (config.mode == MONITOR_VHOST_USER)
        monitor_run_vhost_user(&config, &events, &err);
    else
        monitor_run_kvm(&config, &events, &err);
    report_error(&err);
}
