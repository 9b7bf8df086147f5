/* Runs the mayfly under test as any caller would: a command line, and its standard streams. */
#pragma once

#include "vmm/base/buffer.h"
#include "vmm/base/json.h"
#include "vmm/verify/process_tree.h"

struct verify_run;

/* How the host that a command meets differs from the real one. All zeros is the real one. */
struct job_host {
    const char *state_folder;       /* by default the scratch folder */
    const struct child *namespaces; /* a process whose mounts it shares: see small_disk.h */
    uint32_t refused_call, refusal; /* a system call, and the errno that it fails with */
};

/* Lists end with NULL, and may be NULL. */
struct job_spec {
    const char *tool;           /* to call; without one, `command` is run */
    const char *const *command; /* by default the probe, which is copied in and run as root */
    const char *const *options;
    const char *image;  /* by default the trial's */
    const char *task;   /* by default a new one */
    bool exact;         /* under the operator's own limits, with no more time for the checks */
    const char *policy; /* the path of one from verify_run_derive_policy(), in place of those two */
    const char *built;  /* the command's changes are kept as an image of this name */
    struct job_host host;
};

struct job {
    struct child process;
    int input;
    int output;
    int errors;
    struct buffer unread;
    char task[64];
    json_object *record; /* in the trial's commands */
    struct process_tree process_tree;
};
#define JOB_NONE ((struct job){.process = CHILD_NONE, .input = -1, .output = -1, .errors = -1})

/* Kills the command if it still runs. */
void job_free(struct job *job);
#define SCOPED_JOB SCOPED(job_free)

/* Starts any mayfly command. It takes `arguments`, and dies with verify. `host` may be NULL. */
MUST_CHECK int job_spawn(struct verify_run *verify, struct job *job, json_object *arguments,
                         const struct job_host *host, struct error *err);
/* Runs any mayfly command to its end, and returns its exit status. Unless that is 0, `err` has
 * what it said. */
MUST_CHECK int job_command(struct verify_run *verify, const char *const *words,
                           const struct job_host *host, struct error *err);
/* The same, for a command that has to succeed. */
MUST_CHECK int job_require(struct verify_run *verify, const char *const *words,
                           const struct job_host *host, struct error *err);
/* Starts the probe, which then waits for orders. */
MUST_CHECK int job_start(struct verify_run *verify, struct job *job, const struct job_spec *spec,
                         struct error *err);
/* Gives the probe orders, which it takes, and returns the answers. */
MUST_CHECK json_object *job_ask(struct verify_run *verify, struct job *job,
                                json_object *probe_requests, struct error *err);
/* The same for one order, and its answer alone. */
MUST_CHECK json_object *job_request(struct verify_run *verify, struct job *job, const char *name,
                                    json_object *argument, struct error *err);
/* Ends its input, and returns its exit status. */
MUST_CHECK int job_end(struct verify_run *verify, struct job *job, struct error *err);
/* Brings all that a command has printed into the transcript, whether it runs, has ended or was
 * killed. One that runs is ended first. */
MUST_CHECK int job_collect(struct verify_run *verify, struct job *job, struct error *err);

/* For a command that did not print what was needed. */
int job_fail_with_last_words(const struct job *job, struct error *err);

/* Runs a whole task with `orders`, which it takes and which may be NULL. Returns its result. */
MUST_CHECK json_object *job_run(struct verify_run *verify, const struct job_spec *spec,
                                json_object *probe_requests, struct error *err);
/* The probe's answers in such a result. */
MUST_CHECK json_object *job_answers(json_object *result, struct error *err);

struct task_name {
    char text[64];
};
struct task_name job_new_task(void);
