/*
 * Shares the CPU time that the server itself spends on requests: parsing, listing, relaying and
 * refusing. While another key is active, a key's requests are slowed to a fixed part of the CPUs.
 *
 * Each call charges the account for the CPU time that this thread has used since its last call.
 * `gone` ends a wait when it becomes readable.
 */
#pragma once

#include "vmm/server/share.h"

/* At the start of a request: waits for its turn. Fails with ERROR_QUOTA_EXCEEDED if the key has so
 * many waiting that the turn is far off, and with ERROR_CLIENT_GONE on `gone`. */
MUST_CHECK int pacing_begin(struct account *account, int gone, struct error *err);
/* The same, for a request that must not be refused, or whose connection is not charged to a key. It
 * waits 100 ms at most. */
void pacing_begin_briefly(struct account *account, int gone);
/* Between the pieces of a body or of an answer, or before a long computation. `expected` is the CPU
 * time that the next step will take. It is charged in advance, so that such steps take turns. */
void pacing_continue(struct account *account, int gone, int64_t expected);
/* Only charges, and returns when the account may go on. Call it at the end of a request. */
int64_t pacing_charge(struct account *account);

/* Charges for work that other threads or processes do for the account. */
void pacing_add(struct account *account, int64_t cost);

/* How many CPUs this process may use. */
unsigned pacing_cpu_count(void);
