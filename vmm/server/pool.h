/*
 * A pool of VMs that are jailed and booted, with their control connection open. They have been sent
 * nothing: no entropy, no time, no command. A VM that is taken is never returned.
 *
 * The pool keeps a few kinds of VM (engine, image and VM size): those it was primed with, and those
 * that are requested repeatedly. A VM dies with the thread that started it, so the pool starts them
 * on its own threads, which last as long as the process.
 */
#pragma once

#include "vmm/engine/guest.h"

struct pool;

/* `size` is the number of VMs of each kind. The pool is never freed. */
MUST_CHECK struct pool *pool_create(unsigned size, void (*on_failure)(const struct error *err),
                                    struct error *err);
/* Keeps this kind ready from now on, even while nobody asks for it. */
void pool_prime(struct pool *pool, const struct engine *engine, const struct vm_spec *spec);
/* Undoes every pool_prime(). Those kinds then stay only while they are requested. */
void pool_unprime(struct pool *pool);

/* Returns a VM and sets `guest` as guest_connect() does, or returns NULL if none is ready. `pool`
 * may be NULL. */
struct vm *pool_take(struct pool *pool, const struct engine *engine, const struct vm_spec *spec,
                     struct guest *guest);

/* Makes the pool's threads destroy the idle VMs, and start no more. */
void pool_close(struct pool *pool);
size_t pool_ready(struct pool *pool);
