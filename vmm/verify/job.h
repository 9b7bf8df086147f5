/* Runs the mayfly under test as any caller would: a command line, and its standard streams. */
#pragma once

#include "vmm/base/buffer.h"
#include "vmm/base/json.h"
#include "vmm/verify/private_host.h"
#include "vmm/verify/process_tree.h"

struct verify_run;

/* Changes to the host environment that one command sees. All zeros means no change. */
struct job_host {
    const char *program;      /* by default the mayfly under test */
    const char *state_folder; /* by default the scratch folder */
    const struct private_host *namespaces;
    uint32_t refused_call, refusal; /* a system call, and the errno that it fails with */
    bool stays_dumpable;            /* its processes cannot hide their memory from verify */
    const char *api_key;            /* for $MAYFLY_API_KEY */
};

/* Lists end with NULL, and may be NULL. */
struct job_spec {
    const char *tool;           /* to call; without one, `command` is run */
    const char *const *command; /* by default the probe, which is copied in and run as root */
    const char *const *options;
    const char *image;  /* by default the image under test */
    const char *task;   /* by default a new one */
    bool exact;         /* use EXACT_POLICY, which keeps the operator's own limits */
    const char *policy; /* from verify_run_derive_policy(); overrides `exact` */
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
    json_object *record; /* its entry in verify->commands */
    struct process_tree process_tree;
};
#define JOB_NONE ((struct job){.process = CHILD_NONE, .input = -1, .output = -1, .errors = -1})

/* Kills the command if it still runs. */
void job_free(struct job *job);
#define SCOPED_JOB SCOPED(job_free)

/* Starts any mayfly command, which dies with verify. Takes ownership of `arguments`. `host` may be
 * NULL. */
MUST_CHECK int job_spawn(struct verify_run *verify, struct job *job, json_object *arguments,
                         const struct job_host *host, struct error *err);
/* Runs any mayfly command to its end, and returns its exit status. Unless that is 0, `err` has the
 * first line of its stderr. */
MUST_CHECK int job_command(struct verify_run *verify, const char *const *words,
                           const struct job_host *host, struct error *err);
/* The same, for a command that has to succeed. */
MUST_CHECK int job_require(struct verify_run *verify, const char *const *words,
                           const struct job_host *host, struct error *err);
/* Starts a sandbox with the probe, which then waits for requests. */
MUST_CHECK int job_start(struct verify_run *verify, struct job *job, const struct job_spec *spec,
                         struct error *err);
/* Sends the probe an object of requests, and returns its answers. Takes ownership of the object. */
MUST_CHECK json_object *job_ask(struct verify_run *verify, struct job *job,
                                json_object *probe_requests, struct error *err);
/* The same for one request. Returns only that request's answer. */
MUST_CHECK json_object *job_request(struct verify_run *verify, struct job *job, const char *name,
                                    json_object *argument, struct error *err);
/* Closes the command's stdin, waits for it to exit, and returns its exit status. */
MUST_CHECK int job_end(struct verify_run *verify, struct job *job, struct error *err);
/* Adds all of a command's output to the transcript, whether it is running, has exited or was
 * killed. A running command is ended first. */
MUST_CHECK int job_collect(struct verify_run *verify, struct job *job, struct error *err);

/* Fails with ERROR_NO_ANSWER, quoting the first line of the command's stderr. */
int job_fail_with_stderr(const struct job *job, struct error *err);

/* Runs a sandbox to its end, and returns its JSON result. Takes ownership of `probe_requests`,
 * which may be NULL. */
MUST_CHECK json_object *job_run(struct verify_run *verify, const struct job_spec *spec,
                                json_object *probe_requests, struct error *err);
/* Parses the probe's answers from a result of job_run(). */
MUST_CHECK json_object *job_answers(json_object *result, struct error *err);

struct task_name {
    char text[64];
};
struct task_name job_new_task(void);
