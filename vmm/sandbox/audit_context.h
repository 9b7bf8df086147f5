/* One sandbox's events in the audit log. docs/audit.md lists them. */
#pragma once

#include "vmm/policy/decide.h"
#include "vmm/sandbox/request.h"
#include "vmm/sandbox/result.h"
#include "vmm/sandbox/stream_digest.h"

struct audit_context {
    struct audit log;
    json_object *context; /* fields common to all its events; NULL until the log is open */
    struct stream_digest streams[3]; /* stdin, stdout and stderr */
    const struct tool *tool;         /* if the sandbox is a call of one that exists */
};
#define AUDIT_CONTEXT_NONE ((struct audit_context){.log = AUDIT_NONE})

/* Opens the log, to add events for the sandbox `id`. */
MUST_CHECK int audit_context_join(struct audit_context *audit,
                                  const struct sandbox_request *request, const char *id,
                                  struct error *err);
/* Queues the "request" event. The log must be open. */
MUST_CHECK int audit_context_record_request(struct audit_context *audit,
                                            const struct sandbox_request *request,
                                            struct error *err);
void audit_context_close(struct audit_context *audit);

/* Writes the queued events, and then this one. Takes ownership of `details`, which may be NULL. */
MUST_CHECK int audit_context_write(struct audit_context *audit, const char *event,
                                   json_object *details, struct error *err);
/* Queues "files" events for what was copied. `direction` is "in" or "out". */
MUST_CHECK int audit_context_add_files(struct audit_context *audit, const char *direction,
                                       const struct copy_report *reports, size_t count,
                                       struct error *err);
MUST_CHECK int audit_context_write_result(struct audit_context *audit,
                                          const struct sandbox_result *result, struct error *err);

/* These fail with ERROR_BAD_USAGE for what cannot be a task's id, or a label (KEY=VALUE). */
MUST_CHECK int audit_context_check_task(const char *task, struct error *err);
MUST_CHECK int audit_context_check_label(const char *label, struct error *err);

/* Turns a map of strings into a list of labels. Members that cannot be labels, and those past the
 * limit, are counted in the label "mayfly.omitted". Keys that begin with "mayfly." are left out. */
json_object *audit_context_labels_from(json_object *metadata);

/* Parts of events, which a request for approval shows too. */
void audit_context_set_copies(json_object *details, const struct sandbox_request *request);
json_object *audit_context_describe_limits(const struct limits *limits);
/* Sets "files" to the first `max` of a list, and "omitted" to a summary of any others. */
void audit_context_set_files(json_object *details, json_object *all, size_t max);
/* Returns only the names, since the values may be secrets. */
json_object *audit_context_variable_names(const char *const *env);
