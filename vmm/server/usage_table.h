/* What the files behind usage.h share: the sandboxes that are followed, and their keys. */
#pragma once

#include "vmm/base/thread.h"
#include "vmm/sandbox/id.h"
#include "vmm/sandbox/usage_file.h"
#include "vmm/server/usage.h"

enum usage_gauge {
    GAUGE_SANDBOXES,
    GAUGE_MEMORY,
    GAUGE_SCRATCH, /* the last four are parts of the disk */
    GAUGE_SAVED,
    GAUGE_STORED_RUNS,
    GAUGE_VOLUMES,
    GAUGE_TEMPLATES,
    GAUGE_COUNT,
};

/* These are never freed. */
struct key_usage {
    char id[sizeof(((struct tenant *)NULL)->id)];
    char name[sizeof(((struct tenant *)NULL)->name)];
    size_t position; /* from 0, in the order in which they were added */
    uint64_t gauges[GAUGE_COUNT];
    uint64_t unused;         /* of the memory that its sandboxes were promised */
    uint64_t saving;         /* the likely size of the snapshots that it is making */
    uint64_t volumes_before; /* GAUGE_VOLUMES, at the sampler's last round */
    struct key_usage *next;
};

/* Only the sampling thread removes one, or uses its `file`, `check` and `changed_at`. So that
 * thread may walk the list without the lock. */
struct sandbox_usage {
    char id[SANDBOX_ID_SIZE];
    struct key_usage *key;
    uint64_t size;
    bool is_session;
    bool settled;
    bool evicted;
    bool ended;

    int file;
    uint64_t check; /* of the last record that was read */
    int64_t changed_at;
    int64_t settles_at; /* it counts at its full size until then */
    struct usage_record counted;
    uint64_t unused;
    struct sandbox_usage *next;
};

struct usage_table {
    pthread_mutex_t lock;
    int store; /* these two are folders of the state folder */
    int runs;
    int templates;
    struct key_usage *keys;
    size_t key_count;
    struct sandbox_usage *sandboxes;
    uint64_t disk_spare;   /* see host_disk.h */
    atomic_bool has_saved; /* a save has ended since the snapshots were measured */
};
extern struct usage_table usage_table;

/* Opens a sandbox's usage file. Returns -1 if it has none yet. */
int usage_open_file(const char *id);

/* The caller holds the table's lock for these. */

/* NULL if it is not one of this server's keys, and never was. */
struct key_usage *usage_find_key(const char *id);
void usage_set_gauge(struct key_usage *key, enum usage_gauge gauge, uint64_t value);
uint64_t usage_disk_of(const struct key_usage *key);
/* Takes a new measurement into the metrics. */
void usage_count(struct sandbox_usage *sandbox, const struct usage_record *record);
void usage_set_unused(struct sandbox_usage *sandbox, uint64_t unused);
