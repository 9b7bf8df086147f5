/*
 * Admission: each VM needs a reservation, within its key's quotas and its share of the server's
 * memory (share.h). Those that do not fit wait in a queue, where the key that has the least memory
 * is served first.
 */
#pragma once

#include "vmm/server/share.h"

struct reservation;

/* Call once, after host_memory_configure(). `timeout` is the longest wait in the queue. */
void capacity_configure(size_t queue_max, int64_t timeout, uint64_t unread_max);

/*
 * Reserves `memory` now, or else joins the queue, without waiting. Fails with ERROR_QUOTA_EXCEEDED,
 * ERROR_OVERLOADED (the queue is full), ERROR_DRAINING, or ERROR_BAD_REQUEST (it could never fit).
 */
MUST_CHECK struct reservation *capacity_enter(const struct tenant *tenant, uint64_t memory,
                                              struct error *err);
/* The same, even for a key that is over its share of the disk, so that it can get its files out. */
MUST_CHECK struct reservation *capacity_enter_to_read(const struct tenant *tenant, uint64_t memory,
                                                      struct error *err);
/* For a VM that is running already: it counts like any other, but is never refused. */
MUST_CHECK struct reservation *capacity_adopt(const struct tenant *tenant, uint64_t memory);
/* For a run whose client is told that it was accepted. Its wait then has no timeout, and is refused
 * only if it could never fit. */
void capacity_promise(struct reservation *reservation);
/* Queues a run that an earlier server had accepted. It is promised, and passes no limit. */
MUST_CHECK struct reservation *capacity_readmit(const struct tenant *tenant, uint64_t memory);

/* Waits for the reservation's memory. Fails with ERROR_OVERLOADED or ERROR_QUOTA_EXCEEDED, or with
 * ERROR_INTERRUPTED when `cancel` (or -1) becomes readable. */
MUST_CHECK int capacity_await(struct reservation *reservation, int cancel, struct error *err);
/* Releases the memory, or leaves the queue, until the next capacity_await(). The reservation still
 * counts towards its key's quotas. */
void capacity_await_approval(struct reservation *reservation);
/* After capacity_await(), for a VM that must be booted or cloned: waits until its key has few
 * enough of those under way. Fails as capacity_await() does on `cancel`. */
MUST_CHECK int capacity_await_turn(struct reservation *reservation, int cancel, struct error *err);
/* Call once the VM has started. It does nothing if the reservation has no turn. */
void capacity_end_turn(struct reservation *reservation);
/* For a request that is refused after capacity_enter(): it no longer counts towards its key's
 * starts in a minute. */
void capacity_refund(struct reservation *reservation);
struct account *capacity_account(const struct reservation *reservation);
/* Frees the reservation. Call it after the VM has gone. */
void capacity_leave(struct reservation **reservation);
#define SCOPED_RESERVATION SCOPED(capacity_leave)

/* The size of the smallest VM that a key which has none is waiting for; 0 if no such key waits. */
uint64_t capacity_first_vm_wanted(void);
/* Sets how much of a key's granted memory its idle VMs do not count as using. */
void capacity_set_unused(const char *key_id, uint64_t bytes);
/* Call each second: a waiter's hold on the queue may have ended. */
void capacity_serve(void);

/* Call with a result's size before sending it, and with the negative afterwards. A key with over
 * `unread_max` unread bytes starts no VM, since each new result would be more to hold. */
void capacity_count_unread(const struct tenant *tenant, int64_t change);

/* Refuses all new reservations from now on. */
void capacity_drain(void);

struct capacity_usage {
    uint64_t memory_max;
    uint64_t memory;
    uint64_t unused;
    size_t running;
    size_t queued;
    size_t awaiting_approval;
    bool draining;
};
struct capacity_usage capacity_usage(void);
