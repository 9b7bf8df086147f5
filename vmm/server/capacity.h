/* Admission: each VM needs a ticket, within its key's quotas and the server's memory. */
#pragma once

#include "vmm/server/tenant.h"

struct reservation;

/* Once, before the rest. `patience` is the longest wait in the queue. */
void capacity_configure(uint64_t memory, size_t queue_max, int64_t timeout, uint64_t unread_max);

/*
 * Takes `memory` now, or else a place in the queue. It does not wait. Fails with
 * ERROR_QUOTA_EXCEEDED, ERROR_OVERLOADED (the queue is full), ERROR_DRAINING, or ERROR_BAD_REQUEST
 * (it could never fit).
 */
MUST_CHECK struct reservation *capacity_enter(const struct tenant *tenant, uint64_t memory,
                                              struct error *err);
/* Waits for the ticket's memory. Fails with ERROR_OVERLOADED or ERROR_QUOTA_EXCEEDED, or with
 * ERROR_INTERRUPTED when `cancel` (or -1) becomes readable. */
MUST_CHECK int capacity_await(struct reservation *reservation, int cancel, struct error *err);
/* Gives up the memory, or the place, until the next capacity_await(). The quotas still count it. */
void capacity_await_approval(struct reservation *reservation);
/* After the VM has gone. */
void capacity_leave(struct reservation **reservation);
#define SCOPED_RESERVATION SCOPED(capacity_leave)

/* Counts the bytes of a result while it is being sent, and then their negative. A key with over
 * `unread_max` of them starts no VM, since each result would be more to hold. */
void capacity_count_unread(const struct tenant *tenant, int64_t change);

/* From now on no ticket is given out. */
void capacity_drain(void);

struct capacity_usage {
    uint64_t memory_max;
    uint64_t memory;
    size_t running;
    size_t queued;
    size_t awaiting_approval;
    bool draining;
};
struct capacity_usage capacity_usage(void);
