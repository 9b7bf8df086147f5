/* A sandbox's resource limits, with the names that options and policies give them. */
#pragma once

#include "vmm/base/clock.h"
#include "vmm/base/units.h"

#define DEFAULT_TIMEOUT (60 * SECOND)
#define DEFAULT_MEMORY (512 * MIB)
#define DEFAULT_DISK (1 * GIB)
#define DEFAULT_MAX_OUTPUT (16 * MIB)
/* With every byte escaped, both streams still fit in one JSON document. */
#define MAX_OUTPUT_MAX (128 * MIB)
#define DEFAULT_SESSIONS_MAX 20
#define DEFAULT_SESSION_LIFETIME (3600 * SECOND)
#define DEFAULT_SNAPSHOTS_MAX 20
#define DEFAULT_SNAPSHOTS_SIZE (10 * GIB)

enum limit {
    LIMIT_OF_TIMEOUT,  /* nanoseconds */
    LIMIT_OF_CPU_TIME, /* nanoseconds */
    LIMIT_OF_MEMORY,
    LIMIT_OF_DISK,
    LIMIT_OF_CPUS,
    LIMIT_OF_MAX_OUTPUT,
    LIMIT_COUNT,
};

#define LIMIT_UNSET 0
#define UNLIMITED UINT64_MAX

struct limits {
    uint64_t of[LIMIT_COUNT];
};

enum limit_unit {
    LIMIT_IN_TIME,
    LIMIT_IN_BYTES,
    LIMIT_IN_NUMBER,
};

struct limit_kind {
    const char *name;
    enum limit_unit unit;
    uint64_t usual; /* the default, and the ceiling of a policy that names none */
};
extern const struct limit_kind limit_kinds[LIMIT_COUNT];

struct units_text limit_format(enum limit limit, uint64_t value);
