/* The table of usage, and what requests do to it. */
#include <fcntl.h>
#include <inttypes.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

#include "vmm/base/memory.h"
#include "vmm/base/paths.h"
#include "vmm/sandbox/spec.h"
#include "vmm/sandbox/store.h"
#include "vmm/server/capacity.h"
#include "vmm/server/host_disk.h"
#include "vmm/server/metrics.h"
#include "vmm/server/share.h"
#include "vmm/server/usage_table.h"

/* About the size of an "egress" record and its "egress_end". */
#define AUDIT_BYTES_PER_REQUEST 800

/* About what a snapshot has of its template. */
#define SNAPSHOT_BASE_SIZE (32 * MIB)

struct usage_table usage_table = {PTHREAD_MUTEX_INITIALIZER, -1, -1, .disk_spare = INT64_MAX};

static const struct {
    struct metric metric;
    double unit;
} counters[TOTAL_COUNT] = {
    [TOTAL_SANDBOX_TIME] = {{"mayfly_sandbox_seconds_total", "Time that sandboxes have run."},
                            1e-6},
    [TOTAL_CPU_TIME] = {{"mayfly_cpu_seconds_total", "CPU time of VMs."}, 1e-6},
    [TOTAL_MEMORY] = {{"mayfly_memory_byte_seconds_total", "Memory of VMs, over time."}, 1},
    [TOTAL_EGRESS_SENT] = {{"mayfly_egress_sent_bytes_total", "Bytes from guests."}, 1},
    [TOTAL_EGRESS_RECEIVED] = {{"mayfly_egress_received_bytes_total", "Bytes to guests."}, 1},
    [TOTAL_EGRESS_REQUESTS] = {{"mayfly_egress_requests_total", "Requests from guests."}, 1},
};

static const struct metric disk = {"mayfly_disk_bytes", "Space held in the state folder."};
static const struct {
    const struct metric *metric;
    const char *labels;
} gauges[GAUGE_COUNT] = {
    [GAUGE_SANDBOXES] = {&(struct metric){"mayfly_sandboxes", "Runs and sessions with a VM."}, ""},
    [GAUGE_MEMORY] = {&(struct metric){"mayfly_memory_bytes", "Memory that VMs use now."}, ""},
    [GAUGE_SCRATCH] = {&disk, "kind=\"scratch\""},
    [GAUGE_SAVED] = {&disk, "kind=\"snapshots\""},
    [GAUGE_STORED_RUNS] = {&disk, "kind=\"runs\""},
    [GAUGE_VOLUMES] = {&disk, "kind=\"volumes\""},
    [GAUGE_TEMPLATES] = {&disk, "kind=\"templates\""},
};

int usage_open(struct error *err)
{
    usage_table.store = paths_open_state(STORE_FOLDER, err);
    usage_table.runs = paths_open_state(RUNS_FOLDER, err);
    usage_table.templates = paths_open_state(TEMPLATES_FOLDER, err);
    return usage_table.store < 0 || usage_table.runs < 0 || usage_table.templates < 0 ? -1 : 0;
}

/* A key's series start at 0, so that a scraper can tell how much they first rose. */
static struct key_usage *add_key(const char *id, const char *name)
{
    struct key_usage *key = memory_new(1, sizeof(*key));

    *key = (struct key_usage){.position = usage_table.key_count++, .next = usage_table.keys};
    snprintf(key->id, sizeof(key->id), "%s", id);
    snprintf(key->name, sizeof(key->name), "%s", name);
    for (size_t i = 0; i < TOTAL_COUNT; i++)
        metrics_add_for(&counters[i].metric, id, name, "", 0);
    for (size_t i = 0; i < GAUGE_COUNT; i++)
        metrics_add_for(gauges[i].metric, id, name, gauges[i].labels, 0);
    return usage_table.keys = key;
}

struct key_usage *usage_find_key(const char *id)
{
    for (struct key_usage *key = usage_table.keys; key; key = key->next) {
        if (!strcmp(key->id, id))
            return key;
    }
    SCOPED_TENANT struct tenant *tenant = tenants_find(id);
    return tenant ? add_key(id, tenant->name) : NULL;
}

void usage_set_gauge(struct key_usage *key, enum usage_gauge gauge, uint64_t value)
{
    if (value != key->gauges[gauge])
        metrics_add_for(gauges[gauge].metric, key->id, key->name, gauges[gauge].labels,
                        (double)value - (double)key->gauges[gauge]);
    key->gauges[gauge] = value;
}

static void change_gauge(struct key_usage *key, enum usage_gauge gauge, uint64_t from, uint64_t to)
{
    usage_set_gauge(key, gauge, key->gauges[gauge] - from + to);
}

uint64_t usage_disk_of(const struct key_usage *key)
{
    return key->gauges[GAUGE_SCRATCH] + key->gauges[GAUGE_SAVED] + key->gauges[GAUGE_STORED_RUNS] +
           key->gauges[GAUGE_VOLUMES] + key->gauges[GAUGE_TEMPLATES];
}

/* A guest's requests are recorded by its own recorder, so this is how its key pays for them. */
static void charge_audit(const struct key_usage *key, uint64_t requests)
{
    share_charge(account_by_id(key->id), RESOURCE_AUDIT,
                 (int64_t)MIN(requests, UINT32_MAX) * AUDIT_BYTES_PER_REQUEST);
}

/* Totals only rise, so one that is seen twice, or late, adds nothing. */
void usage_count(struct sandbox_usage *sandbox, const struct usage_record *record)
{
    struct usage_record *counted = &sandbox->counted;
    struct key_usage *key = sandbox->key;

    for (size_t i = 0; i < TOTAL_COUNT; i++) {
        if (record->totals[i] <= counted->totals[i])
            continue;
        metrics_add_for(&counters[i].metric, key->id, key->name, "",
                        (double)(record->totals[i] - counted->totals[i]) * counters[i].unit);
        if (i == TOTAL_EGRESS_REQUESTS)
            charge_audit(key, record->totals[i] - counted->totals[i]);
        counted->totals[i] = record->totals[i];
    }
    const uint64_t memory = sandbox->ended ? 0 : record->memory;
    const uint64_t scratch = sandbox->ended ? 0 : record->disk;
    change_gauge(key, GAUGE_MEMORY, counted->memory, memory);
    change_gauge(key, GAUGE_SCRATCH, counted->disk, scratch);
    counted->memory = memory;
    counted->disk = scratch;
}

void usage_set_unused(struct sandbox_usage *sandbox, uint64_t unused)
{
    if (unused == sandbox->unused)
        return;
    sandbox->key->unused += unused - sandbox->unused;
    sandbox->unused = unused;
    capacity_set_unused(sandbox->key->id, sandbox->key->unused);
}

int usage_open_file(const char *id)
{
    SCOPED_FREE char *path = text_format("%s/" STORE_USAGE, id);

    return openat(usage_table.store, path, O_RDWR | O_CLOEXEC);
}

/* Takes `file`, which may be -1. */
static void follow(json_object *spec, int file)
{
    struct sandbox_usage *sandbox = memory_new(1, sizeof(*sandbox));
    const char *key_id = json_get_text(spec, "key_id");
    struct usage_record earlier = {0};

    if (file >= 0)
        usage_file_read(file, USAGE_COUNTED, &earlier);
    earlier.memory = earlier.disk = 0;
    HOLD(&usage_table.lock);
    *sandbox = (struct sandbox_usage){
        .key = usage_find_key(key_id) ?: add_key(key_id, json_get_text(spec, "key") ?: ""),
        .size = spec_vm_size(spec_part(spec, "vm")).memory,
        .is_session = json_get_flag(spec, "session"),
        .file = file,
        .changed_at = clock_now(),
        .settles_at = NO_DEADLINE,
        .counted = earlier,
        .next = usage_table.sandboxes,
    };
    snprintf(sandbox->id, sizeof(sandbox->id), "%s", json_get_text(spec, "id"));
    change_gauge(sandbox->key, GAUGE_SANDBOXES, 0, 1);
    usage_table.sandboxes = sandbox;
}

/* A session that resumes still has the file of its last supervisor, which has been counted. */
void usage_begin(json_object *spec)
{
    SCOPED_FREE char *path = text_format("%s/" STORE_USAGE, json_get_text(spec, "id"));

    if (json_get_flag(spec, "session"))
        unlinkat(usage_table.store, path, 0);
    follow(spec, -1);
}

void usage_adopt(json_object *spec)
{
    follow(spec, usage_open_file(json_get_text(spec, "id")));
}

static struct sandbox_usage *find_sandbox(const char *id)
{
    struct sandbox_usage *each = usage_table.sandboxes;

    while (each && (each->ended || strcmp(each->id, id) != 0))
        each = each->next;
    return each;
}

void usage_end(const char *id, json_object *totals)
{
    const struct usage_record record = usage_totals_read(totals);
    HOLD(&usage_table.lock);
    struct sandbox_usage *sandbox = find_sandbox(id);

    if (!sandbox)
        return;
    sandbox->ended = true;
    usage_count(sandbox, &record);
    usage_set_unused(sandbox, 0);
    change_gauge(sandbox->key, GAUGE_SANDBOXES, 1, 0);
}

/* A key is within its share if one more key could have as much, and so could each that has more. */
static int check_disk(const struct tenant *tenant, uint64_t more, struct error *err)
{
    const struct account *account = account_of(tenant);
    const struct key_usage *own = usage_find_key(tenant->id);
    const uint64_t held = more + (own ? usage_disk_of(own) + own->saving : 0);
    uint64_t there_is = usage_table.disk_spare;
    uint64_t needed = 2 * held;

    for (const struct key_usage *key = usage_table.keys; key; key = key->next) {
        there_is += usage_disk_of(key);
        needed += key == own ? 0 : MIN(usage_disk_of(key) + key->saving, held);
    }
    if (needed <= there_is || !share_applies(account))
        return 0;
    share_count_refusal(account, RESOURCE_DISK);
    return fail(err, ERROR_QUOTA_EXCEEDED,
                "this key's scratch disks, snapshots, volumes, templates and stored runs would "
                "take %" PRIu64
                "M, which is over its share of the server's disk: kill or delete some of them",
                howmany(held, MIB));
}

int usage_check_disk(const struct tenant *tenant, struct error *err)
{
    HOLD(&usage_table.lock);

    return check_disk(tenant, 0, err);
}

int64_t usage_begin_save(const struct tenant *tenant, const char *id, struct error *err)
{
    HOLD(&usage_table.lock);
    const struct sandbox_usage *sandbox = find_sandbox(id);
    const uint64_t size = sandbox
                              ? SNAPSHOT_BASE_SIZE + MIN(sandbox->counted.memory, sandbox->size) +
                                    sandbox->counted.disk
                              : 0;

    if (check_disk(tenant, size, err) < 0)
        return -1;
    if (sandbox)
        sandbox->key->saving += size;
    return (int64_t)size;
}

void usage_end_save(const struct tenant *tenant, int64_t size)
{
    HOLD(&usage_table.lock);
    struct key_usage *key = usage_find_key(tenant->id);

    if (key)
        key->saving -= (uint64_t)size;
    usage_table.has_saved = true;
}
