/* One sandbox, as its front end's steps share it. Private to this folder. */
#pragma once

#include "vmm/base/env_file.h"
#include "vmm/patch/baseline.h"
#include "vmm/sandbox/audit_context.h"
#include "vmm/sandbox/client.h"
#include "vmm/sandbox/command.h"
#include "vmm/sandbox/run.h"
#include "vmm/sandbox/volume_mounts.h"

struct sandbox {
    struct sandbox_request request; /* with its defaults, and a tool's settings */
    struct sandbox_result *result;
    struct audit_context audit;
    enum sandbox_stage stage;
    enum sandbox_status failure; /* the status to report if the current step fails */
    struct error refusal;        /* has a code after sandbox_refuse() */

    /* Set by admission. */
    struct admission *admission; /* only while approval is awaited */
    const struct tool *tool;
    struct policy *session_policy; /* with `within`: what is kept of the session's policy */
    size_t own_input_count;        /* the first this many inputs are the tool's own files */
    struct buffer input;           /* stdin, when it is held in memory */
    struct host_files {            /* the request's `input_file` and `env_files` */
        json_object *paths;        /* with links resolved, up to the first that failed */
        struct buffer input;
        struct env_files env;
        struct error error; /* has a code if one was not read */
    } host_files;
    struct copy_report *approved; /* the inputs as they were approved; NULL if nobody was asked */
    bool joined_history;
    struct engine_choice choice;
    struct image image;
    json_object *volumes; /* as in volume_mounts.h; NULL for none */
    struct sandbox_command command;
    json_object *spec;

    struct supervisor_handle *supervisor;
    json_object *secret_uses;   /* the "secrets" of its egress plan, or NULL */
    struct sandbox_entry entry; /* its folder, if this process made one */
    struct sandbox_client client;
    struct link *end_watch;    /* a connection on which the end report will come */
    json_object *end_report;   /* once it has come */
    struct link own_watch;     /* that connection, for a request with `within` */
    struct manifest baseline;  /* for `changes` */
    struct baseline copied_in; /* for a patch */
    struct error unrecorded;   /* has a code if its end could not be written to the audit log */
};

static inline struct copier sandbox_copier(const struct sandbox *sandbox)
{
    return (struct copier){.connect = client_connect_copy,
                           .context = &sandbox->client,
                           .filter.exclude = sandbox->request.exclude,
                           .budget.limit = sandbox->request.vm_size.disk +
                                           volume_mounts_size(sandbox->request.within
                                                                  ? sandbox->request.within->spec
                                                                  : sandbox->spec),
                           .user = sandbox->command.user,
                           .links = {sandbox->request.policy, sandbox->tool != NULL},
                           .quiesce = sandbox->result->may_have_run && !sandbox->request.within};
}

/* Takes a sandbox from one stage, and returns the stage that it has reached, or -1. */
typedef int sandbox_step(struct sandbox *sandbox, struct error *err);

/* exec.c: the steps of a request with `within`. */
sandbox_step exec_enter, exec_start, exec_follow;
MUST_CHECK int exec_join_log(struct sandbox *sandbox, struct error *err);

/* sandbox_start.c: gives an admitted sandbox its folder and its supervisor, which starts the VM. */
MUST_CHECK int sandbox_start(struct sandbox *sandbox, struct error *err);
/* Leaves a session to its supervisor. */
MUST_CHECK int sandbox_detach(struct sandbox *sandbox, struct error *err);
/* Waits a moment for the end report. Returns whether it has come. */
bool sandbox_await_end(struct sandbox *sandbox, int64_t timeout);
/* Whether `err` says only that the guest or its supervisor has gone, or has gone silent. */
bool sandbox_is_lost(const struct error *err);
/* If so, and the supervisor knows why, replaces `err` with that. */
void sandbox_explain(struct sandbox *sandbox, struct error *err);

/* sandbox_copies.c: the request's copies, each with its report in the result. */
void sandbox_prepare_reports(struct sandbox *sandbox);
MUST_CHECK int sandbox_copy_in(struct sandbox *sandbox, struct error *err);
/* Copies as many outputs as it can. A copy that fails makes a result that was ok an error. Fails
 * only if it is interrupted. */
MUST_CHECK int sandbox_copy_out(struct sandbox *sandbox, struct error *err);
MUST_CHECK int sandbox_save_layer(struct sandbox *sandbox, struct error *err);
/* For a run that ended before its copies: lists each output that already exists on the host as
 * skipped. Otherwise a file from an earlier run could be mistaken for this run's. */
void sandbox_note_uncopied(struct sandbox *sandbox);
