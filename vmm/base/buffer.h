/* A growable byte buffer. All zeros is an empty buffer. Callers set the limit on its size. */
#pragma once

#include "vmm/base/error.h"

struct buffer {
    char *data; /* NULL until first used, and from then on followed by a NUL */
    size_t size;
    size_t capacity;
};

void buffer_free(struct buffer *buffer);
#define SCOPED_BUFFER SCOPED(buffer_free)

void buffer_append(struct buffer *buffer, const void *data, size_t size);
void buffer_printf(struct buffer *buffer, const char *format, ...) PRINTF_LIKE(2, 3);

/* Appends the rest of `fd`, called `name` in errors. More than `limit` bytes is ERROR_TOO_LARGE. */
MUST_CHECK int buffer_read_fd(struct buffer *buffer, int fd, const char *name, size_t limit,
                              struct error *err);
MUST_CHECK int buffer_read_file(struct buffer *buffer, const char *path, size_t limit,
                                struct error *err);
