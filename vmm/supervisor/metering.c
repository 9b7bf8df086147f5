#include "vmm/supervisor/metering.h"

#include <fcntl.h>
#include <string.h>

#include "vmm/base/room.h"
#include "vmm/jail/jail.h"
#include "vmm/sandbox/store.h"
#include "vmm/supervisor/state.h"

#define MICROSECOND (MILLISECOND / 1000)
/* The VM is measured each time that it has used this much CPU time. An idle one costs nothing. */
#define CPU_STEP (25 * MILLISECOND)
/* Smaller changes wait, so that idle sandboxes do not keep the host's disk busy. The longest wait
 * is the sandbox's age, up to WRITE_INTERVAL_MAX. */
#define CPU_CHANGE_MIN (CPU_STEP / 2 / MICROSECOND)
#define SIZE_CHANGE_MIN MIB
#define WRITE_INTERVAL_MAX (60 * SECOND)

_Static_assert(USAGE_MEASURED == 0 && sizeof(struct usage_record) <= JAIL_SELF_FILE_MAX,
               "a confined supervisor can write its record");

int metering_open(struct supervisor *s, int folder, struct error *err)
{
    s->metering.file = openat(folder, STORE_USAGE, O_WRONLY | O_CREAT | O_TRUNC | O_CLOEXEC, 0600);
    if (s->metering.file < 0)
        return fail_state_write(err, "cannot make the sandbox's usage file");
    return vm_signal_on_cpu_use(s->vm, METERING_SIGNAL, CPU_STEP, err);
}

static bool differ(uint64_t a, uint64_t b, uint64_t least)
{
    return MAX(a, b) - MIN(a, b) >= least;
}

static bool is_worth_writing(const struct supervisor *s, int64_t now)
{
    const struct usage_record *a = &s->metering.current;
    const struct usage_record *b = &s->metering.written;
    const int64_t written_at = s->metering.written_at;

    return now - written_at >= MIN(written_at - s->started_at, WRITE_INTERVAL_MAX) ||
           differ(a->memory, b->memory, SIZE_CHANGE_MIN) ||
           differ(a->disk, b->disk, SIZE_CHANGE_MIN) ||
           differ(a->totals[TOTAL_CPU_TIME], b->totals[TOTAL_CPU_TIME], CPU_CHANGE_MIN) ||
           a->totals[TOTAL_EGRESS_REQUESTS] != b->totals[TOTAL_EGRESS_REQUESTS] ||
           a->totals[TOTAL_EGRESS_SENT] != b->totals[TOTAL_EGRESS_SENT] ||
           a->totals[TOTAL_EGRESS_RECEIVED] != b->totals[TOTAL_EGRESS_RECEIVED];
}

static void write_record(struct metering *metering)
{
    if (metering->file >= 0)
        usage_file_write(metering->file, USAGE_MEASURED, metering->current);
    metering->written = metering->current;
    metering->written_at = metering->updated_at;
}

void metering_update(struct supervisor *s, const struct vm_usage *usage)
{
    struct metering *metering = &s->metering;
    struct usage_record *current = &metering->current;
    const int64_t now = clock_now();

    if (!metering->stopped) {
        /* The time since the last update is charged at the memory that was measured then. */
        metering->memory_seconds +=
            (double)current->memory * (double)(now - metering->updated_at) / (double)SECOND;
        current->totals[TOTAL_MEMORY] = (uint64_t)metering->memory_seconds;
        current->totals[TOTAL_SANDBOX_TIME] = (uint64_t)((now - s->started_at) / MICROSECOND);
        current->totals[TOTAL_CPU_TIME] = (uint64_t)(s->health.usage.cpu_time / MICROSECOND);
    }
    current->memory = usage->memory;
    current->disk = usage->disk;
    metering->updated_at = now;
    if (is_worth_writing(s, now))
        write_record(metering);
}

void metering_add_egress(struct supervisor *s, const struct broker_report *report)
{
    uint64_t *totals = s->metering.current.totals;

    totals[TOTAL_EGRESS_SENT] += (uint64_t)spec_number(report->details, "sent");
    totals[TOTAL_EGRESS_RECEIVED] += (uint64_t)spec_number(report->details, "received");
    totals[TOTAL_EGRESS_REQUESTS] += !strcmp(report->event, "egress");
    health_measure(s);
}

void metering_stop(struct supervisor *s)
{
    if (s->working && !s->metering.stopped)
        write_record(&s->metering);
    s->metering.stopped = true;
}
