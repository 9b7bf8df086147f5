/*
 * Allocation on the host. These functions abort when memory runs out, so they never return NULL for
 * lack of it. Bound any size that comes from outside before you allocate it. Release with free().
 *
 * The guest agent, the monitor and virtio/ must survive a failed allocation, and do not use these.
 */
#pragma once

#include "vmm/base/macros.h"

/* `count` zeroed items. The count may be 0. */
MUST_CHECK void *memory_new(size_t count, size_t size) __attribute__((malloc, returns_nonnull));
/* Like reallocarray(): added items are not zeroed. The count may be 0. */
MUST_CHECK void *memory_resize(void *memory, size_t count, size_t size)
    __attribute__((returns_nonnull));

/* NULL gives NULL. */
MUST_CHECK char *text_copy(const char *text);
/* At most `size` bytes of `text`, and a NUL. */
MUST_CHECK char *text_copy_n(const char *text, size_t size) __attribute__((returns_nonnull));
MUST_CHECK char *text_format(const char *format, ...) PRINTF_LIKE(1, 2)
    __attribute__((returns_nonnull));
