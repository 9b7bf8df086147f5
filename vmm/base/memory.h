/*
 * Allocation. When memory runs out, the process aborts: these functions, and everything built on
 * them (buffers, FIFOs, JSON values), never report a failed allocation. So bound any size that
 * comes from outside before you allocate it. Release with free().
 *
 * The monitor and virtio/ allocate only as they start, and do not use these.
 */
#pragma once

#include <stdarg.h>
#include <stdbool.h>

#include "vmm/base/macros.h"

/* For a process with a memory limit that its input can reach: exit with `status`, not abort. */
void memory_exit_on_failure(int status);

/* For a library call that fails only for lack of memory: aborts unless it `succeeded`. */
void memory_require(bool succeeded);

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
MUST_CHECK char *text_vformat(const char *format, va_list arguments) PRINTF_LIKE(1, 0)
    __attribute__((returns_nonnull));
