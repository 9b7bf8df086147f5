#include "vmm/server/metrics_page.h"

#include "vmm/server/connections.h"
#include "vmm/server/front.h"
#include "vmm/server/metrics.h"
#include "vmm/server/pool.h"
#include "vmm/server/sessions.h"

void metrics_page_print(struct buffer *page, const struct tenant *reader)
{
    const struct capacity_usage usage = capacity_usage();
    const struct {
        const char *name;
        const char *help;
        uint64_t value;
    } gauges[] = {
        {"mayfly_vms_running", "Runs and sessions that have their memory.", usage.running},
        {"mayfly_vms_queued", "Runs and sessions that wait for memory.", usage.queued},
        {"mayfly_approvals_waiting", "Runs that wait for a person.", usage.awaiting_approval},
        {"mayfly_memory_reserved_bytes", "The sizes of the running VMs.", usage.memory},
        {"mayfly_memory_counted_bytes", "What they count as using.",
         usage.memory - MIN(usage.unused, usage.memory)},
        {"mayfly_memory_limit_bytes", "The most that they may count as using.", usage.memory_max},
        {"mayfly_sessions", "Sessions that are starting or open.", sessions_count()},
        {"mayfly_pool_ready", "VMs that wait in the pool.",
         service.pool ? pool_ready(service.pool) : 0},
        {"mayfly_connections", "Open connections.", connections_count()},
    };

    for (size_t i = 0; i < ARRAY_LEN(gauges); i++)
        metrics_print_gauge(page, gauges[i].name, gauges[i].help, gauges[i].value);
    metrics_print(page, reader->admin ? NULL : reader->id);
}
