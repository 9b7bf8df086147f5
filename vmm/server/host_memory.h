/*
 * How much memory the server's VMs may have.
 *
 * A VM is promised its whole size, but takes from the host only the pages that it touches. So there
 * are two limits: --max-memory for what VMs count as using, and --overcommit times that for what
 * they are promised. Any thread may call these, and none takes a lock.
 */
#pragma once

#include <stdbool.h>
#include <stdint.h>

/* Call once, before the rest. */
void host_memory_configure(uint64_t max, unsigned overcommit, uint64_t least);

uint64_t host_memory_max(void);
/* The limit on the sum of the VMs' sizes. */
uint64_t host_memory_promise_max(void);
/* What is left for new VMs, if the others count as `in_use`. Nothing, while the host is short. */
uint64_t host_memory_free(uint64_t in_use);

/* What a VM that has finished starting counts as: what it uses, from the floor up to its size. */
uint64_t host_memory_count(uint64_t size, uint64_t resident);

/* Measures whether the host itself is about to run out, whoever has its memory. */
bool host_memory_check_short(void);
