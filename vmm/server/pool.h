/*
 * A pool of waiting supervisors, whose VMs are jailed and booted. The guests have been sent
 * nothing: no entropy, no time, no command. A supervisor that is taken is never returned.
 *
 * The pool keeps a few kinds of VM: those it was primed with, and those that are requested
 * repeatedly. A kind is a value of spec_vm(). The functions below borrow it, and its image.
 *
 * Keys share the pool by the rule in share.h. A key holds the kinds that its requests brought, and
 * each VM that it took until that one has been replaced.
 */
#pragma once

#include "vmm/sandbox/launch.h"
#include "vmm/server/share.h"

struct pool;

/* `size` is the number of VMs of each kind. The pool is never freed. */
MUST_CHECK struct pool *pool_create(unsigned size, void (*on_failure)(const struct error *err),
                                    struct error *err);
/* Keeps this kind ready from now on, even while nobody asks for it. */
void pool_prime(struct pool *pool, json_object *vm, const struct image *image);
/* Undoes every pool_prime(). Those kinds then stay only while they are requested. */
void pool_unprime(struct pool *pool);

/* Sets `supervisor` if one of this kind is ready, and within the account's share. */
void pool_take_vm(struct pool *pool, const struct account *account, json_object *vm,
                  const struct image *image, struct supervisor_handle *supervisor);
size_t pool_ready(struct pool *pool);

/* Makes the pool's threads destroy the idle VMs, and end. */
void pool_close(struct pool *pool);
/* After pool_close(): how many of those threads are still at work. Until then, 0. */
size_t pool_busy(struct pool *pool);
