/* How one sandbox ended. The result borrows its request's copy paths. */
#pragma once

#include "vmm/copy/report.h"
#include "vmm/engine/engine.h"
#include "vmm/policy/limits.h"
#include "vmm/sandbox/id.h"
#include "vmm/sandbox/process.h"

enum sandbox_status {
    STATUS_ERROR, /* mayfly or the VM failed */
    STATUS_EXITED,
    STATUS_SIGNALED,
    STATUS_TIMED_OUT,
    STATUS_OUT_OF_MEMORY,
    STATUS_ALLOWED, /* a dry run that would have run */
    STATUS_CLOSED,  /* a session that was told to end */
    STATUS_SPAWN_FAILED,
    STATUS_DENIED,
    STATUS_INVALID_INPUT,
    STATUS_INVALID_OUTPUT,
    STATUS_CANCELLED, /* a caller or an operator ended it */
};

struct sandbox_result {
    char id[SANDBOX_ID_SIZE];
    enum sandbox_status status;
    struct error error; /* for STATUS_ERROR, STATUS_SPAWN_FAILED and those after it */
    struct process_outcome process;

    struct copy_report *inputs;
    size_t input_count;
    struct copy_report *outputs; /* the request's, and then one for its `changes` */
    size_t output_count;
    json_object *changes;         /* NULL unless asked for and collected */
    struct copy_path *copy_paths; /* a tool's inputs, which are not the request's own */
    size_t copy_path_count;

    bool is_session;
    bool detached; /* a session is open, or a command runs on with no client; the status is
                      "allowed" */
    bool is_call;
    bool may_have_run;         /* its command was sent to the guest */
    bool is_unrecorded;        /* its end could not be written to the audit log */
    json_object *cancelled_by; /* for the audit log; may be NULL */
    json_object *output;       /* a tool's output, once validated */
    json_object *denials;      /* NULL if there are none */
    json_object *decision;     /* of a dry run */
    struct limits limits;      /* the limits that applied */

    int64_t requested_at; /* a clock_now() time */
    int64_t finished_at;
    struct vm_usage usage; /* CPU time counts from the command's start */
    json_object *totals;   /* for the audit log, as in usage_file.h; NULL if it had no such file */

    /* NULL or empty until known. */
    const char *engine;
    struct error fallback; /* has a code if "auto" chose emulation: why kvm cannot be used */
    const char *start;
    json_object *confinement; /* the members of confinement_report() */
    char *image;
    char image_digest[80];
};

/* Gives the sandbox its id, and starts its clock. */
void sandbox_result_init(struct sandbox_result *result);
void sandbox_result_free(struct sandbox_result *result);
#define SCOPED_RESULT SCOPED(sandbox_result_free)

void sandbox_result_fail(struct sandbox_result *result, enum sandbox_status status,
                         const struct error *err);

/* The command exited with 0, and every file that was asked for came back; or a dry run was
 * allowed; or a session was closed. */
bool sandbox_result_is_ok(const struct sandbox_result *result);
/* Whether `error` is set. */
bool sandbox_result_has_error(const struct sandbox_result *result);
/* What the mayfly command exits with. */
int sandbox_result_exit_status(const struct sandbox_result *result);

/* Sets `start` and `confinement` from what the supervisor says of its VM: {start, confinement}. */
void sandbox_result_read_vm(struct sandbox_result *result, json_object *vm);
void sandbox_result_set_confinement(const struct sandbox_result *result, json_object *object);

/* The name of a status; NULL past the last. */
const char *sandbox_status_name(size_t status);

/* A path that a copy left out: `path` within the copy whose guest path is `root`. */
struct skipped_path {
    const char *root;
    const char *path;
    enum skip_reason reason;
    bool is_input;
};
typedef void skipped_visitor(void *context, const struct skipped_path *skipped);
/* Visits at most `limit` of them, the outputs' first. Returns how many more there are. */
size_t sandbox_result_each_skipped(const struct sandbox_result *result, size_t limit,
                                   skipped_visitor *visit, void *context);

/* The caller releases these. In order: the whole result; a summary without its streams and files;
 * and the list of files that were copied. */
json_object *sandbox_result_json(const struct sandbox_result *result);
json_object *sandbox_result_summary(const struct sandbox_result *result);
json_object *copy_reports_json(const struct copy_report *reports, size_t count);
