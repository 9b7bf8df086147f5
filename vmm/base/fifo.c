#include "vmm/base/fifo.h"

#include <string.h>

void fifo_free(struct fifo *fifo)
{
    free(fifo->data);
    *fifo = (struct fifo){0};
}

char *fifo_reserve(struct fifo *fifo, size_t size, struct error *err)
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
        size_t capacity = MAX(fifo->end + size + 1, fifo->capacity * 2);
        char *grown = size < SIZE_MAX / 4 ? realloc(fifo->data, capacity) : NULL;
        if (!grown) {
            error_set(err, ERROR_HOST_ERROR, "there is no memory for %zu more bytes", size);
            return NULL;
        }
        fifo->data = grown;
        fifo->capacity = capacity;
    }
    return fifo->data + fifo->end;
}

int fifo_append(struct fifo *fifo, const void *data, size_t size, struct error *err)
{
    if (size == 0)
        return 0;
    char *room = fifo_reserve(fifo, size, err);
    if (!room)
        return -1;
    memcpy(room, data, size);
    fifo_commit(fifo, size);
    return 0;
}
