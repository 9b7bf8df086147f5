/* A session's log: the latest output that came while no client was attached. "logs" reads all of
 * it, and "attach" the part of one command that no client has had yet. */
#pragma once

#include <sys/queue.h>

#include "vmm/protocol/link.h"

#define OUTPUT_LOG_MAX (4 * MIB)

struct supervisor;
struct connection;

struct output_chunk {
    TAILQ_ENTRY(output_chunk) link;
    uint64_t offset;
    uint32_t process;
    uint32_t type;
    bool delivered; /* an attached client has had it */
    size_t size;
    char *data;
};

/* All zeros is an empty log. Offsets count every byte that was ever added. */
struct output_log {
    TAILQ_HEAD(output_chunks, output_chunk) chunks;
    size_t cost; /* the bytes held, and a charge for each chunk */
    uint64_t start;
    uint64_t end;
};

/* `type` is FRAME_STDOUT or FRAME_STDERR. The oldest output makes way. */
void output_log_add(struct supervisor *s, uint32_t process, uint32_t type, const char *data,
                    size_t size);
/* Queues for a newly attached connection what its command has in the log, after any gap. */
void output_log_replay(struct output_log *log, struct connection *c);

/* For a snapshot. */
json_object *output_log_save(const struct output_log *log);
void output_log_restore(struct supervisor *s, json_object *saved);

int output_log_start(struct supervisor *s, struct connection *c, struct error *err);
int output_log_take(struct supervisor *s, struct connection *c, const struct frame *frame,
                    struct error *err);
int output_log_advance(struct supervisor *s, struct connection *c, struct error *err);
/* For a follower, when the sandbox ends. */
void output_log_finish(struct supervisor *s, struct connection *c);
