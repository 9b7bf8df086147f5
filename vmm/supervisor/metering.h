/* Adds up what the sandbox uses, and keeps its usage file (vmm/sandbox/usage_file.h) current. */
#pragma once

#include <signal.h>

#include "vmm/egress/broker.h"
#include "vmm/engine/engine.h"
#include "vmm/sandbox/usage_file.h"

/* Comes whenever the VM has done some work, and so may have taken more memory or disk. */
#define METERING_SIGNAL SIGPROF

struct supervisor;

struct metering {
    int file;     /* -1 if the sandbox has no folder */
    bool stopped; /* the totals are final */
    struct usage_record current;
    struct usage_record written;
    double memory_seconds;
    int64_t updated_at;
    int64_t written_at;
};

/* Call before the supervisor is confined, with METERING_SIGNAL blocked. */
MUST_CHECK int metering_open(struct supervisor *s, int folder, struct error *err);
/* For health_measure(), which has just measured `usage`. */
void metering_update(struct supervisor *s, const struct vm_usage *usage);
/* Adds a request that has begun, or the bytes of one that has ended. */
void metering_add_egress(struct supervisor *s, const struct broker_report *report);
/* Makes the totals final, and writes them. */
void metering_stop(struct supervisor *s);
