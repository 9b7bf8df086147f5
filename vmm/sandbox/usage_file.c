#include "vmm/sandbox/usage_file.h"

#include <fcntl.h>
#include <unistd.h>

#include "vmm/base/fd.h"
#include "vmm/sandbox/spec.h"
#include "vmm/sandbox/store.h"

static const char *const names[TOTAL_COUNT] = {
    [TOTAL_SANDBOX_TIME] = "sandbox_us",
    [TOTAL_CPU_TIME] = "cpu_us",
    [TOTAL_MEMORY] = "memory_byte_seconds",
    [TOTAL_EGRESS_SENT] = "egress_sent_bytes",
    [TOTAL_EGRESS_RECEIVED] = "egress_received_bytes",
    [TOTAL_EGRESS_REQUESTS] = "egress_requests",
};

/* It is not 0 for a record of zeros, which is what a hole in the file reads as. */
static uint64_t checksum(const struct usage_record *record)
{
    uint64_t sum = (1 + record->memory) * 31 + record->disk;

    for (size_t i = 0; i < TOTAL_SLOTS; i++)
        sum = sum * 31 + record->totals[i];
    return sum;
}

void usage_file_write(int file, enum usage_slot slot, struct usage_record record)
{
    record.check = checksum(&record);
    (void)!pwrite(file, &record, sizeof(record), (off_t)(slot * sizeof(record)));
}

bool usage_file_read(int file, enum usage_slot slot, struct usage_record *record)
{
    struct usage_record found;

    if (fd_read_at(file, &found, sizeof(found), slot * sizeof(found)) < 0 ||
        found.check != checksum(&found))
        return false;
    *record = found;
    return true;
}

json_object *usage_file_totals(int folder)
{
    SCOPED_FD int file = openat(folder, STORE_USAGE, O_RDONLY | O_CLOEXEC);
    struct usage_record record;

    return usage_file_read(file, USAGE_MEASURED, &record) ? usage_totals_json(&record) : NULL;
}

json_object *usage_totals_json(const struct usage_record *record)
{
    json_object *totals = json_new_object();

    for (size_t i = 0; i < TOTAL_COUNT; i++)
        json_set_int(totals, names[i], (int64_t)MIN(record->totals[i], INT64_MAX));
    return totals;
}

struct usage_record usage_totals_read(json_object *totals)
{
    struct usage_record record = {0};

    for (size_t i = 0; i < TOTAL_COUNT; i++)
        record.totals[i] = (uint64_t)spec_number(totals, names[i]);
    return record;
}
