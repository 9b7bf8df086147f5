#include "vmm/supervisor/idle.h"

#include "vmm/supervisor/command.h"

/* A guest that uses more than one part in this many of a CPU is at work. */
#define BUSY_CPU_PARTS 10
/* How much later a pause that has failed is tried again. */
#define RETRY_INTERVAL (30 * SECOND)

/* A client that only waits for the sandbox's end does not use it. */
static bool has_client(const struct supervisor *s)
{
    for (const struct connection *c = s->connections; c; c = c->next) {
        if (c->operation && !c->awaits_end)
            return true;
    }
    return false;
}

/* An interpreter that runs a cell has a client. */
static bool has_command(const struct supervisor *s)
{
    for (const struct command *each = s->commands; each; each = each->next) {
        if (!each->finished && !each->is_interpreter)
            return true;
    }
    return false;
}

static uint64_t egress_traffic(const struct supervisor *s)
{
    const uint64_t *totals = s->metering.current.totals;

    return totals[TOTAL_EGRESS_REQUESTS] + totals[TOTAL_EGRESS_SENT] +
           totals[TOTAL_EGRESS_RECEIVED];
}

/* Once a port has been used, a command in the background is taken to be its server, which waits
 * for requests. Otherwise no sandbox with a server could ever be idle. */
static bool is_in_use(const struct supervisor *s)
{
    return has_client(s) || s->ports.forwarder.count > 0 ||
           (has_command(s) && !s->idle.serves_ports);
}

/* Some things would not outlast this process: the listeners of published ports, and the CA and the
 * placeholders that a process in the guest may have read. */
static bool must_stay(const struct supervisor *s)
{
    json_object *secrets = s->egress.broker ? spec_part(s->egress.broker->plan, "secrets") : NULL;

    return s->ports.listeners.count > 0 ||
           (secrets && json_object_object_length(secrets) > 0 && s->last_number > 0 && s->commands);
}

/* A port's connection waits, unanswered, until the guest runs again. If that cannot be recorded,
 * the connection times out. */
static void wake_for_port(struct supervisor *s)
{
    struct error ignored;

    s->idle.since = 0;
    if (s->ports.forwarder.count > 0 && save_is_idle(s))
        (void)!save_thaw(s, NULL, s->expires_at - clock_now(), &ignored);
}

void idle_advance(struct supervisor *s)
{
    const int64_t span = spec_number(s->spec, "idle");
    const int64_t now = clock_now();
    struct idle *idle = &s->idle;

    if (save_is_frozen(s))
        wake_for_port(s);
    idle->serves_ports |= s->ports.forwarder.count > 0;
    if (!span || !s->detached || s->save.phase != SAVE_IDLE)
        return;
    if (is_in_use(s) || !s->guest.confirmed) {
        idle->since = 0;
        return;
    }
    if (!idle->since || now >= time_after(idle->since, span)) {
        const int64_t cpu_time = vm_usage(s->vm).cpu_time;
        const bool was_quiet = idle->since && idle->traffic == egress_traffic(s) &&
                               cpu_time - idle->cpu_time <= (now - idle->since) / BUSY_CPU_PARTS;

        *idle = (struct idle){was_quiet ? now + RETRY_INTERVAL : now, cpu_time, egress_traffic(s),
                              idle->serves_ports};
        if (was_quiet && now < s->expires_at)
            save_when_idle(s, must_stay(s));
    }
    supervisor_wake_at(s, time_after(idle->since, span));
}
