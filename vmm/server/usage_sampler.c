/* The thread that reads the usage files, and acts on them. usage.h declares it. */
#include <poll.h>

#include "vmm/base/fd.h"
#include "vmm/base/memory.h"
#include "vmm/base/room.h"
#include "vmm/sandbox/spec.h"
#include "vmm/server/host_disk.h"
#include "vmm/server/host_memory.h"
#include "vmm/server/log.h"
#include "vmm/server/pressure.h"
#include "vmm/server/usage_table.h"

#define TICK_MS 100
/* A file that has not changed for this long is read only this often, unless the host is short. */
#define IDLE_TIME (1 * SECOND)
/* How long a sandbox that has started still counts at its full size. A session's first command
 * comes in that time. A run is there to work, and should rather queue than be ended. */
#define SESSION_SETTLE_TIME (1 * SECOND)
#define RUN_SETTLE_TIME (60 * SECOND)
/* Snapshots and stored runs are measured this often, and whenever the free space has changed by a
 * sixteenth. */
#define SAVED_INTERVAL (10 * SECOND)
#define SAVED_CHANGE_FRACTION 16

struct sampler {
    int64_t read_all_at;
    int64_t measure_saved_at;
    uint64_t spare_then; /* when the snapshots were last measured */
    /* What all keys held when the host last had enough. If another program makes it short, no
     * sandbox ends unless they grow beyond this. */
    uint64_t allowed[PRESSURE_COUNT];
};

/* A session's file says what has been counted, for the server that may adopt it. Its page has just
 * been written to, so that costs the disk nothing more. */
static void sample(struct sandbox_usage *sandbox, int64_t now)
{
    struct usage_record record;

    if (!usage_file_read(sandbox->file, USAGE_MEASURED, &record) || record.check == sandbox->check)
        return;
    sandbox->check = record.check;
    sandbox->changed_at = now;
    if (sandbox->is_session)
        usage_file_write(sandbox->file, USAGE_COUNTED, record);
    HOLD(&usage_table.lock);
    usage_count(sandbox, &record);
    if (sandbox->settles_at == NO_DEADLINE)
        sandbox->settles_at = now + (sandbox->is_session ? SESSION_SETTLE_TIME : RUN_SETTLE_TIME);
}

/* Takes those that have ended out of the table, into the list `ended`. Returns the others. */
static struct sandbox_usage *take_ended(struct sandbox_usage **ended)
{
    HOLD(&usage_table.lock);

    for (struct sandbox_usage **slot = &usage_table.sandboxes, *each; (each = *slot);) {
        if (!each->ended) {
            slot = &each->next;
            continue;
        }
        *slot = each->next;
        each->next = *ended;
        *ended = each;
    }
    return usage_table.sandboxes;
}

static void sample_sandboxes(bool all, int64_t now)
{
    struct sandbox_usage *ended = NULL;

    for (struct sandbox_usage *each = take_ended(&ended); each; each = each->next) {
        if (!all && now - each->changed_at >= IDLE_TIME)
            continue;
        if (each->file < 0)
            each->file = usage_open_file(each->id);
        sample(each, now);
    }
    /* One that crashed reported no totals, but its file is still open here. */
    while (ended) {
        SCOPED_FREE struct sandbox_usage *each = ended;

        ended = each->next;
        sample(each, now);
        fd_close(&each->file);
    }
}

/* Takes `measured`, which maps ids of keys to sizes. Other servers' keys are left out. */
static void set_sizes(enum usage_gauge gauge, json_object *measured)
{
    SCOPED_JSON json_object *sizes = measured;
    HOLD(&usage_table.lock);

    json_object_object_foreach (sizes, id, size) {
        (void)size;
        usage_find_key(id);
    }
    for (struct key_usage *key = usage_table.keys; key; key = key->next)
        usage_set_gauge(key, gauge, (uint64_t)spec_number(sizes, key->id));
}

static void sample_saved(struct sampler *sampler, uint64_t spare, int64_t now)
{
    const uint64_t change = MAX(spare, sampler->spare_then) - MIN(spare, sampler->spare_then);

    if (now < sampler->measure_saved_at && change <= sampler->spare_then / SAVED_CHANGE_FRACTION)
        return;
    sampler->measure_saved_at = now + SAVED_INTERVAL;
    sampler->spare_then = spare;
    set_sizes(GAUGE_SAVED, host_disk_measure_saved(usage_table.store));
    set_sizes(GAUGE_STORED_RUNS, host_disk_measure_runs(usage_table.runs));
}

/* Returns whether the disk is short. */
static bool sample_disk(struct sampler *sampler, int64_t now)
{
    int64_t spare;
    uint64_t charged = 0;

    if (room_measure(usage_table.store, &spare) < 0)
        return false;
    sample_saved(sampler, (uint64_t)MAX(spare, 0), now);
    HOLD(&usage_table.lock);
    usage_table.disk_spare = (uint64_t)MAX(spare, 0);
    for (const struct key_usage *key = usage_table.keys; key; key = key->next)
        charged += usage_disk_of(key);
    return host_disk_is_short(usage_table.disk_spare, charged);
}

/* The caller holds the table's lock for the next three. */

/* Fills in `keys`, by their positions, and returns the sum. A sandbox that is being ended is left
 * out. What an emulator takes beyond the VM's size is not the key's doing, and is left out too. */
static uint64_t list_holdings(enum pressure kind, struct holding *keys)
{
    const bool is_disk = kind == PRESSURE_DISK;
    uint64_t sum = 0;

    for (const struct key_usage *key = usage_table.keys; key; key = key->next) {
        const uint64_t lasting = key->gauges[GAUGE_SAVED] + key->gauges[GAUGE_STORED_RUNS];

        keys[key->position] = (struct holding){key->id, key->name, .total = is_disk ? lasting : 0};
        sum += keys[key->position].total;
    }
    for (const struct sandbox_usage *each = usage_table.sandboxes; each; each = each->next) {
        const uint64_t held = is_disk ? each->counted.disk : MIN(each->counted.memory, each->size);
        struct holding *key = &keys[each->key->position];

        if (each->evicted)
            continue;
        sum += held;
        key->total += held;
        if (held > key->largest) {
            key->largest = held;
            key->largest_id = each->id;
        }
    }
    return sum;
}

/* Ends sandboxes until the keys hold at most `max`, and while the host is short, at most
 * *allowed. */
static void relieve(enum pressure kind, uint64_t max, bool is_short, uint64_t *allowed)
{
    SCOPED_FREE struct holding *keys = memory_new(usage_table.key_count, sizeof(*keys));
    const uint64_t sum = list_holdings(kind, keys);
    struct error err;
    uint64_t share;

    if (!is_short || *allowed == UINT64_MAX)
        *allowed = sum;
    for (const struct holding *key;
         (key = pressure_choose(keys, usage_table.key_count, MIN(max, *allowed), &share));
         list_holdings(kind, keys)) {
        if (pressure_evict(kind, key, share, &err) < 0) {
            log_failure("kill_failed", &err);
            return;
        }
        CONTAINER_OF(key->largest_id, struct sandbox_usage, id)->evicted = true;
    }
}

static void release_idle_memory(int64_t now)
{
    for (struct sandbox_usage *each = usage_table.sandboxes; each; each = each->next) {
        if (!each->ended && now >= each->settles_at)
            usage_set_unused(each,
                             each->size - host_memory_count(each->size, each->counted.memory));
    }
}

static void run_round(struct sampler *sampler)
{
    const int64_t now = clock_now();
    const bool memory_is_short = host_memory_check_short();
    const bool disk_is_short = sample_disk(sampler, now);
    const bool is_due = now >= sampler->read_all_at;

    sample_sandboxes(is_due || memory_is_short || disk_is_short, now);
    if (is_due)
        sampler->read_all_at = now + IDLE_TIME;
    HOLD(&usage_table.lock);
    release_idle_memory(now);
    relieve(PRESSURE_MEMORY, host_memory_max(), memory_is_short,
            &sampler->allowed[PRESSURE_MEMORY]);
    relieve(PRESSURE_DISK, UINT64_MAX, disk_is_short, &sampler->allowed[PRESSURE_DISK]);
}

static _Noreturn void *sampler_main(void *unused)
{
    struct sampler sampler = {.allowed = {UINT64_MAX, UINT64_MAX}};

    (void)unused;
    for (;; poll(NULL, 0, TICK_MS))
        run_round(&sampler);
}

int usage_start(struct error *err)
{
    return thread_start(sampler_main, NULL, err);
}
