/*
 * Ends sandboxes when memory or the state folder's disk runs short.
 *
 * Shares are max-min fair: they are equal, but what one key does not use of its share goes to the
 * others. Once there is not enough, the largest sandbox of the key that is furthest over its share
 * ends. A key that is within its share never loses one.
 */
#pragma once

#include "vmm/base/error.h"

enum pressure {
    PRESSURE_MEMORY,
    PRESSURE_DISK,
    PRESSURE_COUNT,
};

/* What one key holds of a resource. */
struct holding {
    const char *key_id;
    const char *key_name;
    uint64_t total;
    uint64_t largest; /* what its largest running sandbox holds; 0 if it has none */
    const char *largest_id;
};

/* Returns the key whose largest sandbox must end for all to fit in `limit`, and sets *share.
 * Returns NULL if they fit, or if no key that is over its share has a sandbox to end. */
const struct holding *pressure_choose(const struct holding *keys, size_t count, uint64_t limit,
                                      uint64_t *share);
/* Starts to end that sandbox, and tells the log and the metrics. It does not wait. */
MUST_CHECK int pressure_evict(enum pressure kind, const struct holding *key, uint64_t share,
                              struct error *err);
