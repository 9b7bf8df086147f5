/*
 * A build's log: a line of JSON for each of E2B's log entries. The build holds a lock on the file
 * while it runs, so a free lock shows that its server has gone.
 */
#pragma once

#include "vmm/base/buffer.h"
#include "vmm/server/tenant.h"

struct build_log {
    int file;
    uint64_t size;
    char step[16];      /* E2B's name for the current one */
    struct buffer line; /* of output, that has not ended yet */
    json_object *tail;  /* the step's last entries of output */
    bool is_full;
};
#define BUILD_LOG_NONE ((struct build_log){.file = -1})

/* Drops the key's oldest logs, to stay within their limit. */
MUST_CHECK int build_log_open(struct build_log *log, const struct tenant *tenant, const char *id,
                              struct error *err);
void build_log_close(struct build_log *log);

/* A log that cannot be written does not stop its build. */
void build_log_begin_step(struct build_log *log, const char *step);
void build_log_say(struct build_log *log, const char *level, const char *format, ...)
    PRINTF_LIKE(3, 4);
/* A guest's output, in pieces of any size. */
void build_log_output(struct build_log *log, const char *data, size_t size);

bool build_log_is_open(const struct tenant *tenant, const char *id);
void build_log_remove(const struct tenant *tenant, const char *id);
/* An array of at most `limit` entries, from the `offset`th. A log that has gone has none. */
MUST_CHECK json_object *build_log_read(const struct tenant *tenant, const char *id, int64_t offset,
                                       int64_t limit, struct error *err);
