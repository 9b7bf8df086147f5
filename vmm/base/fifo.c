#include "vmm/base/fifo.h"

#include <string.h>

#include "vmm/base/memory.h"

void fifo_free(struct fifo *fifo)
{
    free(fifo->data);
    *fifo = (struct fifo){0};
}

char *fifo_reserve(struct fifo *fifo, size_t size)
{
    size_t held = fifo_size(fifo);

    /* Compact only when that moves no more bytes than were dropped, to keep the total cost
     * linear. */
    if (fifo->data && fifo->start > 0 && held <= fifo->start) {
        memcpy(fifo->data, fifo->data + fifo->start, held);
        fifo->start = 0;
        fifo->end = held;
    }
    if (!fifo->data || size > fifo->capacity - fifo->end) {
        memory_require(size < SIZE_MAX / 4);
        fifo->capacity = MAX(fifo->end + size + 1, fifo->capacity * 2);
        fifo->data = memory_resize(fifo->data, fifo->capacity, 1);
    }
    return fifo->data + fifo->end;
}

void fifo_append(struct fifo *fifo, const void *data, size_t size)
{
    if (size == 0)
        return;
    memcpy(fifo_reserve(fifo, size), data, size);
    fifo_commit(fifo, size);
}
