/* The latest output of a running command. Any thread may read it while another adds to it. */
#pragma once

#include <pthread.h>

#include "vmm/base/fifo.h"
#include "vmm/base/json.h"

/* Of each stream. */
#define OUTPUT_TAIL_MAX (64 * KIB)

/* All zeros is an empty one. */
struct output_tail {
    pthread_mutex_t mutex;
    struct fifo streams[2];   /* stdout and stderr */
    bool truncated[2];        /* its beginning has been dropped */
    uint64_t sizes[2];        /* of all that was ever added */
    struct output_tail *copy; /* NULL, or another that gets the same output */
};

void output_tail_add(struct output_tail *tail, size_t stream, const char *data, size_t size);
/* Sets "stdout", "stderr" and their "_truncated" flags, as a result has them. */
void output_tail_describe(struct output_tail *tail, json_object *object);
void output_tail_free(struct output_tail *tail);
