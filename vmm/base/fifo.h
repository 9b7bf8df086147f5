/* A queue of bytes. All zeros is an empty one. Callers set the limit on its size. */
#pragma once

#include "vmm/base/macros.h"

struct fifo {
    char *data;
    size_t start;
    size_t end;
    size_t capacity;
};

void fifo_free(struct fifo *fifo);

static inline size_t fifo_size(const struct fifo *fifo)
{
    return fifo->end - fifo->start;
}

/* The oldest bytes. The pointer stays valid, even after fifo_drop(), until the next fifo_reserve()
 * or fifo_append(). */
static inline const char *fifo_front(const struct fifo *fifo)
{
    return fifo->data ? fifo->data + fifo->start : "";
}

static inline void fifo_drop(struct fifo *fifo, size_t size)
{
    fifo->start += size;
}

/* Makes room for `size` more bytes, to be filled in place and then committed. */
MUST_CHECK char *fifo_reserve(struct fifo *fifo, size_t size);

static inline void fifo_commit(struct fifo *fifo, size_t size)
{
    fifo->end += size;
}

void fifo_append(struct fifo *fifo, const void *data, size_t size);
