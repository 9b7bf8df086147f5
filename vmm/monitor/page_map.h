/*
 * Tells which pages of the guest's memory this process has its own copy of, from its
 * /proc/PID/pagemap. No other page can differ from the file or the zeros that it started as. KVM's
 * log of dirty pages would slow every guest, since it rules out huge pages.
 */
#pragma once

#include <stdbool.h>

#include "vmm/base/error.h"

/* Asks the supervisor for the page map: see control.h. Call it while this process is dumpable. */
MUST_CHECK int page_map_receive(struct error *err);

#define PAGE_MAP_BATCH 8192
/* Sets a flag for each of `count` host pages from `start`, at most PAGE_MAP_BATCH. Returns whether
 * any is set. With no page map all are, which makes a save slower but no larger. */
bool page_map_find_written(const uint8_t *start, size_t count, bool *written);
