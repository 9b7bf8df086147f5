/*
 * What a sandbox uses, as measured on the host, in the file `usage` in its folder.
 *
 * The supervisor overwrites one small record there when the figures change. So a server can follow
 * thousands of sandboxes without waking any, and the figures outlast a supervisor that crashes.
 * Records are binary, and only gain totals, since a supervisor can be older than its reader.
 */
#pragma once

#include "vmm/base/json.h"

/* Each counts from when the sandbox could take commands. A run's stop when its command ends. */
enum usage_total {
    TOTAL_SANDBOX_TIME, /* these two are microseconds */
    TOTAL_CPU_TIME,
    TOTAL_MEMORY,      /* byte-seconds */
    TOTAL_EGRESS_SENT, /* these two are bytes */
    TOTAL_EGRESS_RECEIVED,
    TOTAL_EGRESS_REQUESTS, /* allowed or denied */
    TOTAL_COUNT,
};
#define TOTAL_SLOTS 13

struct usage_record {
    uint64_t check;  /* tells a whole record from one that is being written */
    uint64_t memory; /* these two are as in struct vm_usage */
    uint64_t disk;
    uint64_t totals[TOTAL_SLOTS];
};

enum usage_slot {
    USAGE_MEASURED, /* by the supervisor */
    USAGE_COUNTED,  /* by a server: the totals that are in its metrics */
};

/* A write that fails leaves the older record, and the next one makes up for it. */
void usage_file_write(int file, enum usage_slot slot, struct usage_record record);
/* Returns false, and leaves `record` alone, if there is no whole record. */
bool usage_file_read(int file, enum usage_slot slot, struct usage_record *record);
/* The last totals that were written in a sandbox's folder; NULL if there are none. */
json_object *usage_file_totals(int folder);

/* The totals as the audit log has them, and back. One that is missing reads as 0. */
json_object *usage_totals_json(const struct usage_record *record);
struct usage_record usage_totals_read(json_object *totals);
