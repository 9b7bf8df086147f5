/* One task, as every front end describes it. The request borrows all that it points to. */
#pragma once

#include "vmm/copy/copy_path.h"
#include "vmm/engine/engine.h"
#include "vmm/image/image.h"
#include "vmm/policy/egress_rules.h"
#include "vmm/sandbox/id.h"
#include "vmm/sandbox/process.h"

#define TOOL_INPUT_MAX (16 * MIB)

/* A VM that was saved. */
struct resumable {
    char id[SANDBOX_ID_SIZE]; /* of the session that it was */
    int file;                 /* from vm_save() */
    struct image image;       /* held open, since its name may be given to another */
};

/* Start from SANDBOX_REQUEST_INIT. What is left NULL or 0 has its default. */
struct sandbox_request {
    const struct policy *policy; /* with none, everything but a tool is allowed */
    const char *tool;            /* its input is the JSON in io.input_data */
    const char *input_file;      /* or in this host file, which the policy must grant */
    const char *task;            /* whose history this joins */
    const char *const *labels;   /* KEY=VALUE; ends with NULL */
    const char *audit_file;      /* these two win over the policy's */
    const char *audit_key_file;
    bool dry_run;

    /* Who asks, where that is not this process's user. Each key has histories of its own. */
    const char *key_id;
    const char *key_name;
    const char *peer;
    const struct endpoint *webhook; /* where the caller will send the result, if anywhere */

    /* In place of a command: see session.h. The policy's lifetime for sessions is the timeout. */
    struct session *session;
    uint64_t open_sessions;         /* how many others count against the policy's sessions.max */
    const struct resumable *origin; /* set by session_start_from() */

    struct pool *pool; /* where to look first for a VM */
    const char *engine;
    const char *image;
    bool show_progress; /* of pulling the image, if stderr is a terminal */
    bool allow_weak_jail;
    bool cold; /* as in struct vm_spec */

    const char *const *command; /* ends with NULL; by default the image's ENTRYPOINT and CMD */
    const char *const *env;     /* NAME=VALUE, over the image's; ends with NULL */
    const char *workdir;
    const char *user;
    struct process_io io;

    struct requested_egress
        requested_egress; /* all of its egress or, under a policy, the part that it wants */

    struct vm_size vm_size;
    int64_t timeout; /* NO_DEADLINE for none, which is the default with a terminal */
    int64_t cpu_time;

    const struct copy_path *inputs;
    size_t input_count;
    const struct copy_path *outputs;
    size_t output_count;
    const struct copy_path *changes; /* an output, for what changed under its guest folder */
    /* Why the last of those places has only its names and no descriptor; otherwise NULL. The task
     * cannot run, but is judged and recorded: a denial must not depend on what exists. */
    const struct error *unopened;
    const char *const *exclude; /* as in struct tree_filter */

    /* If the command succeeds, the root file system's changes are written here as an OCI layer
     * tar of at most twice the disk's size. It is hostile, and whole only if the result is ok. */
    int layer;
    const char *layer_name; /* of the image that it will become */
    /* Becoming readable ends the task, with the error ERROR_INTERRUPTED. */
    int cancel;

    /* These may be NULL. They are called from within sandbox_run(). */
    void (*on_fallback)(void *context, const struct error *reason); /* "auto" chose emulation */
    void (*on_approval)(void *context, const char *id);             /* it waits for a person */
    void (*on_start)(void *context);                                /* the command is running */
    /* The task is allowed and about to get its VM. This may wait, and its failure is the task's. */
    int (*before_vm)(void *context, struct error *err);
    /* The result is final and on record, and only teardown is left. Not called for every task. */
    void (*on_result)(void *context);
    void *context;
};
#define SANDBOX_REQUEST_INIT                                                                       \
    ((struct sandbox_request){.io = PROCESS_IO_NONE, .layer = -1, .cancel = -1})

/* Fills in the defaults that do not depend on the image, and refuses what is out of range. */
MUST_CHECK int sandbox_request_complete(struct sandbox_request *request, struct error *err);

/* The request's limits, as a policy has them. */
struct limits sandbox_request_limits(const struct sandbox_request *request);
void sandbox_request_set_limits(struct sandbox_request *request, const struct limits *limits);
