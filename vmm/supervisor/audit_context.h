/* What one task leaves in the audit log. docs/audit.md lists the events. */
#pragma once

#include "vmm/policy/decide.h"
#include "vmm/sandbox/request.h"
#include "vmm/sandbox/result.h"

/* A stream, as it went by. */
struct witness {
    uint64_t size;
    struct sha256 hash;
    bool keeps_text;
    struct buffer text;
};

void witness_begin(struct witness *witness, bool keeps_text);
void witness_add(struct witness *witness, const void *data, size_t size);
/* Frees what it holds, and returns its record. */
json_object *witness_end(struct witness *witness);

struct trail {
    struct audit log;
    json_object *context;      /* what every event of the task says; NULL until the log is open */
    struct witness streams[3]; /* stdin, stdout and stderr */
};
#define TRAIL_NONE ((struct trail){.log = AUDIT_NONE})

/* Opens the log, to add to the record of `id`. */
MUST_CHECK int trail_join(struct trail *trail, const struct sandbox_request *request,
                          const char *id, struct error *err);
/* Queues the request, in a log that is open. */
MUST_CHECK int trail_record_request(struct trail *trail, const struct sandbox_request *request,
                                    struct error *err);
void trail_close(struct trail *trail);

void trail_witness(struct trail *trail, int stream, const void *data, size_t size);

/* Writes what is queued, and then an event. Takes `details`, which may be NULL. */
MUST_CHECK int trail_write(struct trail *trail, const char *event, json_object *details,
                           struct error *err);
/* Queues the files that copies moved. `direction` is "in" or "out". */
MUST_CHECK int trail_add_files(struct trail *trail, const char *direction,
                               const struct copy_report *reports, size_t count, struct error *err);
MUST_CHECK int trail_write_result(struct trail *trail, const struct sandbox_result *result,
                                  struct error *err);

/* These fail with "bad_usage" for what cannot be a task's id, or a label (KEY=VALUE). */
MUST_CHECK int trail_check_task(const char *task, struct error *err);
MUST_CHECK int trail_check_label(const char *label, struct error *err);

/* Parts of events, which a request for approval shows too. */
void trail_set_copies(json_object *details, const struct sandbox_request *request);
json_object *trail_describe_limits(const struct limits *limits);
/* Only the names, since values are where secrets travel. */
json_object *trail_variable_names(const char *const *env);
