/* A request for one sandbox, as every front end builds it. It borrows all that it points to. */
#pragma once

#include "vmm/copy/copy_path.h"
#include "vmm/engine/engine.h"
#include "vmm/image/image.h"
#include "vmm/policy/egress_rules.h"
#include "vmm/sandbox/id.h"
#include "vmm/sandbox/process.h"

#define TOOL_INPUT_MAX (16 * MIB)

struct sandbox_entry;

/* A VM that was saved, from store_open_origin(). Threads may share it, and never write to it. */
struct origin_vm {
    json_object *spec; /* of the paused sandbox or the snapshot */
    int file;
    int base;       /* what its memory rests on, or -1 */
    bool disk_only; /* boot afresh on its disk */
    struct image image;
    int baseline; /* what `mayfly diff` compares with, or -1 */
};
#define ORIGIN_VM_NONE                                                                             \
    ((struct origin_vm){.file = -1, .base = -1, .image = IMAGE_NONE, .baseline = -1})
void origin_vm_close(struct origin_vm *origin);

/* What only a session has. A session runs commands on request, until it is killed or expires. */
struct session_request {
    bool wanted;
    const char *name;   /* may be NULL */
    int64_t expires_in; /* may be 0. The policy's lifetime caps it, and every later timeout. */
    bool refuse_cap;    /* deny the request if that would shorten `expires_in` */
    bool pauses;        /* at expiry, instead of ending */
    bool pauses_disk_only;
    bool auto_resume; /* once it is paused, any use resumes it */
    int64_t idle;     /* it pauses after this long unused, until its next use; 0 for the policy's */
    json_object *note; /* kept in its folder for the front end; may be NULL */
    /* The key's other sessions, for sessions.max. Those with no key are counted in the store. */
    uint64_t others;
    bool name_is_free;              /* the caller knows that, so the store need not be searched */
    const struct origin_vm *origin; /* see sandbox_request_start_from() */
    /* A paused sandbox, locked by store_lock_saved(), whose id and folder this one takes over. If
     * it fails to start, that stays paused. */
    struct sandbox_entry *resumes;
    json_object *by; /* who asks for a resume, if that may not be the owner; or NULL */
    struct sandbox_entry *snapshot; /* on the command line: the one that `origin` is from */
    bool from_disk;                 /* to start from a snapshot's disk alone */
    bool is_import;                 /* it is only admitted, to become a snapshot: see export.h */
    struct { /* set by sandbox_new(), since admission replaces the request's own */
        int64_t timeout;
        int64_t cpu_time;
    } asked;
};

/* Asks for a session. A lifetime that was given must be granted whole, and the default is an hour,
 * or less if the policy says so. */
void session_request_begin(struct session_request *session);

/* For a run that its front end stores, so that a later process can carry on with it. Its request
 * for approval outlasts this process, and its task's history counts it once. */
struct stored_request {
    bool is_stored;
    bool is_repeat; /* an earlier process had begun to admit it */
};

/* For a sandbox that vmm/image/build starts. */
struct build_step_request {
    /* As in FRAME_BUILD_MOUNTS; or NULL. A file may name a `secret` in place of its content. It may
     * then have a `variable`, and no target. */
    json_object *mounts;
    bool reports_denials; /* it gets a broker even with no grant, to learn which hosts it wanted */
    bool is_own_command;  /* the policy's "build" grants it, and not its "commands" */
};

/* Start from SANDBOX_REQUEST_INIT. What is left NULL or 0 has its default. */
struct sandbox_request {
    const struct policy *policy; /* with none, everything but a tool is allowed */
    const char *tool;            /* its input is the JSON in io.input_data */
    const char *input_file;      /* or in this host file, which the policy must grant */
    const char *task;            /* the task whose history this call joins */
    const char *const *labels;   /* KEY=VALUE; ends with NULL */
    const char *audit_file;      /* these two override the policy's */
    const char *audit_key_file;
    bool dry_run;
    bool unlisted; /* a run that needs no folder, since it ends with its caller */
    bool detach;   /* with `within`: the command runs on alone, and its output goes to the log */
    struct stored_request stored;

    /* The caller, if that is not this process's user. Each key has its own task histories. */
    const char *key_id;
    const char *key_name;
    const char *peer;
    const struct endpoint *webhook; /* where the caller will send the result, if anywhere */

    struct session_request session; /* in place of a command */

    /* An open session in which to run the command and make the copies, in place of a new VM.
     * Relative guest paths start at the command's folder. There need be no command. */
    struct sandbox_entry *within;

    const char *engine;
    const char *image;
    /* If set, this is booted, and `image` is only the name that the policy judges. */
    const struct image *opened_image;
    bool is_own_image;      /* the policy's "images" need not list it */
    const char *pull_queue; /* as in struct pull_settings */
    bool show_progress;     /* of pulling the image, if stderr is a terminal */
    bool allow_weak_jail;
    bool cold; /* as in struct vm_spec */

    const char *const *command;   /* ends with NULL; by default the image's ENTRYPOINT and CMD */
    const char *const *env;       /* NAME=VALUE, over the image's; ends with NULL */
    const char *const *env_files; /* host files with more, which the policy must grant */
    const char *workdir;
    const char *user;
    struct process_io io;
    const char *const *publish; /* [ADDRESS:]HOST_PORT:GUEST_PORT; ends with NULL */

    /* With no policy, all of the sandbox's egress. Under a policy, the part that it asks for. */
    struct requested_egress requested_egress;

    const char *const *volumes; /* NAME:GUEST[:ro]; ends with NULL. A saved VM keeps its own. */
    const char *volume_owner;   /* whose they are (volume_store.h); NULL for no key's */
    bool is_volume_helper;      /* see volume_actions.h */

    struct vm_size vm_size;
    int64_t timeout; /* NO_DEADLINE for none, which is the default with a terminal */
    int64_t cpu_time;

    const struct copy_path *inputs;
    size_t input_count;
    const struct copy_path *outputs;
    size_t output_count;
    const struct copy_path *changes; /* an output, for what changed under its guest folder */
    /* If the last of those copy paths could not be opened, the error; otherwise NULL. That path has
     * names but no descriptor. The request cannot run, but is still decided and recorded, because a
     * denial must not depend on which files exist. */
    const struct error *unopened;
    const char *const *exclude; /* as in struct tree_filter */

    /* If the command succeeds, the root file system's changes are written to `layer` as an
     * OCI layer tar of at most twice the disk's size. The tar is untrusted, and is complete only if
     * the result is ok. */
    const char *layer_name; /* of the image that it will become */
    int layer;
    struct build_step_request build;
    /* When this descriptor becomes readable, the sandbox ends with ERROR_INTERRUPTED. */
    int cancel;
    /* May be NULL. If this points to a caller by then, the status is "cancelled" and not "error",
     * and the audit log names that caller. */
    json_object *_Atomic const *cancelled_by;
};
#define SANDBOX_REQUEST_INIT                                                                       \
    ((struct sandbox_request){.io = PROCESS_IO_NONE, .layer = -1, .cancel = -1})

/* Fills in the defaults that do not depend on the image, and refuses what is out of range. */
MUST_CHECK int sandbox_request_complete(struct sandbox_request *request, struct error *err);

/* For the name of a "sandbox" or a "snapshot". */
MUST_CHECK int sandbox_check_name(const char *name, const char *noun, struct error *err);

/* The request's limits, in the form that a policy uses. */
struct limits sandbox_request_limits(const struct sandbox_request *request);
void sandbox_request_set_limits(struct sandbox_request *request, const struct limits *limits);

/* Makes a session start from a saved VM, with its engine, image, size and variables. The request's
 * own variables override those. */
void sandbox_request_start_from(struct sandbox_request *request, const struct origin_vm *origin);
