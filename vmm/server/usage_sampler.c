/* The thread that reads the usage files, and acts on them. usage.h declares it. */
#include <poll.h>

#include "vmm/base/fd.h"
#include "vmm/base/memory.h"
#include "vmm/base/room.h"
#include "vmm/sandbox/spec.h"
#include "vmm/sandbox/volume_mounts.h"
#include "vmm/sandbox/volume_store.h"
#include "vmm/server/capacity.h"
#include "vmm/server/host_disk.h"
#include "vmm/server/host_memory.h"
#include "vmm/server/log.h"
#include "vmm/server/pressure.h"
#include "vmm/server/share.h"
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
/* How much VMs may still grow by once the host is short of memory. */
#define MEMORY_SLACK (64 * MIB)
/* How long a key waits for its first VM before room is made for that. */
#define FIRST_VM_WAIT (5 * SECOND)
#define NO_MARK UINT64_MAX

/* The ways to say what a sandbox holds. */
enum measure {
    MEMORY_USED,
    MEMORY_SETTLED, /* what admission counts, of those that are no longer counted in full */
    SCRATCH_USED,
};

struct sampler {
    int64_t read_all_at;
    int64_t measure_saved_at;
    uint64_t spare_then; /* when the snapshots were last measured */
    bool disk_is_short;
    uint64_t disk_slack;
    /* What all sandboxes held when the host last had enough. If snapshots or another program make
     * it short, no sandbox ends unless they grow beyond this. */
    uint64_t memory_mark;
    uint64_t scratch_mark;
    /* The least that they have held. It is above --max-memory if a restart has lowered that, and
     * then too no sandbox ends unless they grow. */
    uint64_t least_memory;
    int64_t none_waited_at; /* when every key that wanted a VM last had one */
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

    if (!atomic_exchange(&usage_table.has_saved, false) && now < sampler->measure_saved_at &&
        change <= sampler->spare_then / SAVED_CHANGE_FRACTION)
        return;
    sampler->measure_saved_at = now + SAVED_INTERVAL;
    sampler->spare_then = spare;
    set_sizes(GAUGE_SAVED, host_disk_measure_saved(usage_table.store));
    set_sizes(GAUGE_STORED_RUNS, host_disk_measure_runs(usage_table.runs));
    set_sizes(GAUGE_VOLUMES, volume_measure_keys());
    set_sizes(GAUGE_TEMPLATES, host_disk_measure_templates(usage_table.templates));
}

static void sample_disk(struct sampler *sampler, int64_t now)
{
    int64_t spare;
    uint64_t charged = 0;

    if (room_measure(usage_table.store, &spare) < 0)
        return;
    sample_saved(sampler, (uint64_t)MAX(spare, 0), now);
    HOLD(&usage_table.lock);
    usage_table.disk_spare = (uint64_t)MAX(spare, 0);
    for (const struct key_usage *key = usage_table.keys; key; key = key->next)
        charged += usage_disk_of(key);
    sampler->disk_is_short = host_disk_is_short(usage_table.disk_spare, charged);
    sampler->disk_slack = host_disk_slack(usage_table.disk_spare, charged);
}

/* The caller holds the table's lock from here to run_round(). */

/* What an emulator takes beyond the VM's size is not the key's doing, and is left out. */
static uint64_t held_by(const struct sandbox_usage *sandbox, enum measure measure)
{
    if (sandbox->evicted || sandbox->ended)
        return 0;
    if (measure == MEMORY_SETTLED)
        return sandbox->settled ? sandbox->size - sandbox->unused : 0;
    return measure == SCRATCH_USED ? sandbox->counted.disk
                                   : MIN(sandbox->counted.memory, sandbox->size);
}

/* What of the disk a key holds besides its scratch disks. */
static uint64_t lasting_of(const struct key_usage *key)
{
    return usage_disk_of(key) - key->gauges[GAUGE_SCRATCH];
}

/* Fills in `keys`, by their positions. */
static void list_holdings(enum measure measure, struct holding *keys)
{
    for (const struct key_usage *key = usage_table.keys; key; key = key->next)
        keys[key->position] = (struct holding){
            key->id, key->name, .total = measure == SCRATCH_USED ? lasting_of(key) : 0};
    for (const struct sandbox_usage *each = usage_table.sandboxes; each; each = each->next) {
        const uint64_t held = held_by(each, measure);
        struct holding *key = &keys[each->key->position];

        key->total += held;
        if (held > key->largest) {
            key->largest = held;
            key->largest_id = each->id;
        }
    }
}

/* Ends sandboxes until the keys fit in `limit`, with one more key that holds `wanted`. A server's
 * only key has no share of the disk: its writers are stopped by room.h alone. */
static void relieve(enum measure measure, uint64_t limit, uint64_t wanted)
{
    const enum pressure kind = measure == SCRATCH_USED ? PRESSURE_DISK : PRESSURE_MEMORY;
    const size_t count = usage_table.key_count + 1;
    SCOPED_FREE struct holding *keys = memory_new(count, sizeof(*keys));
    struct error err;
    uint64_t share;

    keys[count - 1].total = wanted;
    for (;;) {
        list_holdings(measure, keys);
        const struct holding *key = pressure_choose(keys, count, limit, &share);
        if (!key || wanted > share ||
            (kind == PRESSURE_DISK && !share_applies(account_by_id(key->key_id))))
            return;
        if (pressure_evict(kind, key, share, &err) < 0) {
            log_failure("kill_failed", &err);
            return;
        }
        CONTAINER_OF(key->largest_id, struct sandbox_usage, id)->evicted = true;
    }
}

static uint64_t held_by_all(enum measure measure)
{
    uint64_t sum = 0;

    for (const struct sandbox_usage *each = usage_table.sandboxes; each; each = each->next)
        sum += held_by(each, measure);
    return sum;
}

static void relieve_disk(struct sampler *sampler)
{
    if (!sampler->disk_is_short || sampler->scratch_mark == NO_MARK) {
        sampler->scratch_mark = held_by_all(SCRATCH_USED);
        return;
    }
    uint64_t limit = sampler->scratch_mark + sampler->disk_slack;
    for (const struct key_usage *key = usage_table.keys; key; key = key->next)
        limit += lasting_of(key);
    relieve(SCRATCH_USED, limit, 0);
}

/* One that is frozen is still in the table, but writes nothing. */
static bool writes_volume(const struct sandbox_usage *sandbox)
{
    SCOPED_ENTRY struct sandbox_entry entry = SANDBOX_ENTRY_NONE;

    return store_open(&entry, sandbox->id, &(struct error){0}) == 0 &&
           entry.state != SANDBOX_PAUSED && volume_mounts_are_written(entry.spec);
}

static void end_volume_writers(const struct key_usage *key, struct holding holding, uint64_t share)
{
    struct error err;

    for (struct sandbox_usage *each = usage_table.sandboxes; each; each = each->next) {
        if (each->key != key || each->evicted || each->ended || !writes_volume(each))
            continue;
        holding.largest = key->gauges[GAUGE_VOLUMES];
        holding.largest_id = each->id;
        each->evicted = pressure_evict(PRESSURE_DISK, &holding, share, &err) == 0;
        if (!each->evicted)
            log_failure("kill_failed", &err);
    }
}

/* Ending a sandbox frees nothing of its volumes, so this cannot wait until the disk is short. The
 * share is that of usage_check_disk(): it leaves as much for one more key. */
static void stop_volume_growth(void)
{
    const size_t count = usage_table.key_count + 1;

    for (struct key_usage *key = usage_table.keys; key; key = key->next) {
        const bool grew = key->gauges[GAUGE_VOLUMES] > key->volumes_before;
        uint64_t there_is = usage_table.disk_spare;
        uint64_t share;

        key->volumes_before = key->gauges[GAUGE_VOLUMES];
        if (!grew || !share_applies(account_by_id(key->id)))
            continue;
        SCOPED_FREE struct holding *keys = memory_new(count, sizeof(*keys));
        list_holdings(SCRATCH_USED, keys);
        for (size_t i = 0; i < count; i++)
            there_is += keys[i].total;
        keys[count - 1].total = there_is;
        pressure_choose(keys, count, there_is, &share);
        if (lasting_of(key) > share)
            end_volume_writers(key, keys[key->position], share);
    }
}

/* Admission leaves room for one more key, but idle sandboxes can then grow into that. With no
 * overcommit they cannot. */
static void relieve_memory(struct sampler *sampler, bool is_short, int64_t now)
{
    const uint64_t used = held_by_all(MEMORY_USED);
    const uint64_t wanted = capacity_first_vm_wanted();

    if (!is_short || sampler->memory_mark == NO_MARK)
        sampler->memory_mark = used;
    sampler->least_memory = MIN(sampler->least_memory, used);
    const uint64_t most = sampler->least_memory > host_memory_max()
                              ? sampler->least_memory + MEMORY_SLACK
                              : host_memory_max();
    const uint64_t limit = MIN(most, sampler->memory_mark + MEMORY_SLACK);
    if (used > limit)
        relieve(MEMORY_USED, limit, 0);
    if (!wanted || is_short)
        sampler->none_waited_at = now;
    else if (now - sampler->none_waited_at >= FIRST_VM_WAIT &&
             host_memory_promise_max() > host_memory_max())
        relieve(MEMORY_SETTLED, host_memory_max(), wanted);
}

static void release_idle_memory(int64_t now)
{
    for (struct sandbox_usage *each = usage_table.sandboxes; each; each = each->next) {
        each->settled = now >= each->settles_at;
        if (each->settled && !each->ended)
            usage_set_unused(each,
                             each->size - host_memory_count(each->size, each->counted.memory));
    }
}

static void run_round(struct sampler *sampler)
{
    const int64_t now = clock_now();
    const bool memory_is_short = host_memory_check_short();
    const bool is_due = now >= sampler->read_all_at;

    sample_disk(sampler, now);
    sample_sandboxes(is_due || memory_is_short || sampler->disk_is_short, now);
    if (is_due)
        sampler->read_all_at = now + IDLE_TIME;
    HOLD(&usage_table.lock);
    release_idle_memory(now);
    relieve_memory(sampler, memory_is_short, now);
    relieve_disk(sampler);
    stop_volume_growth();
}

static _Noreturn void *sampler_main(void *unused)
{
    struct sampler sampler = {.memory_mark = NO_MARK,
                              .scratch_mark = NO_MARK,
                              .least_memory = NO_MARK,
                              .none_waited_at = clock_now()};

    (void)unused;
    for (;; poll(NULL, 0, TICK_MS))
        run_round(&sampler);
}

int usage_start(struct error *err)
{
    return thread_start(sampler_main, NULL, err);
}
