/*
 * VMs that are jailed and booted, with their control connection open, and that have been told
 * nothing: no entropy, no time, no task. One that is taken never comes back.
 *
 * The pool keeps a few kinds (engine, image and shape): those it was primed with, and those that
 * are asked for again and again. Its own threads start them, and last as long as the process, so a
 * VM from here outlives the thread that takes it.
 */
#pragma once

#include "vmm/engine/guest.h"

struct pool;

/* `size` is the number of VMs of each kind. The pool is never freed. */
MUST_CHECK struct pool *pool_create(unsigned size, void (*on_failure)(const struct error *err),
                                    struct error *err);
/* Keeps this kind ready from now on, even while nobody asks for it. */
void pool_prime(struct pool *pool, const struct engine *engine, const struct vm_spec *spec);
/* Leaves every kind to demand again. */
void pool_unprime(struct pool *pool);

/* Returns a VM and sets `guest` as guest_connect() does, or returns NULL if none is ready. `pool`
 * may be NULL. */
struct vm *pool_take(struct pool *pool, const struct engine *engine, const struct vm_spec *spec,
                     struct guest *guest);

/* Has the VMs that wait destroyed, and starts no more. */
void pool_close(struct pool *pool);
size_t pool_ready(struct pool *pool);
