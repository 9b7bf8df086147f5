/* Checks a log's chain. */
#pragma once

#include "vmm/audit/audit.h"
#include "vmm/audit/reader.h"

struct audit_verification {
    const char *head;  /* a hash that must be in the chain, or NULL */
    const char *after; /* the hash that the first line must follow, or NULL */
    /* May be NULL. Gets each line that has a seal, in the same reading, and also after a break. */
    audit_visitor *visit;
    void *context;

    /* Found: */
    bool has_failed; /* a line so far has not passed */
    uint64_t records;
    uint64_t first; /* the first record's number; above 1 once older ones have expired */
    struct seal last;
    bool has_kept_head; /* the state folder has a head for this path, so the end was checked */
    uint64_t unsynced;  /* records that were written, but lost when the host stopped */
    json_object *torn;  /* the caller's array, which gets {"file", "line"} for each torn line that
                           the chain accounts for */
};

/* Fails with ERROR_AUDIT_BROKEN, naming the first line that is not as it was written. */
MUST_CHECK int audit_verify(const struct audit_settings *settings, struct audit_verification *found,
                            struct error *err);
