/* The state of one sandbox during sandbox_run(). Private to this folder. */
#pragma once

#include "vmm/copy/files.h"
#include "vmm/sandbox/command.h"
#include "vmm/sandbox/audit_context.h"
#include "vmm/supervisor/egress.h"
#include "vmm/supervisor/warm_up.h"

struct sandbox {
    struct sandbox_request request; /* with its defaults, and a tool's settings */
    struct sandbox_result *result;
    struct audit_context audit;
    enum sandbox_status failure; /* the status to report if the current step fails */

    const struct tool *tool;
    size_t own_input_count;  /* the first this many inputs are the tool's own files */
    struct buffer input;     /* stdin, when it is held in memory */
    struct input_file {      /* for the request's `input_file` */
        char path[PATH_MAX]; /* with links resolved */
        struct buffer content;
        struct error error; /* has a code if the file was not read */
    } input_file;
    struct copy_report *approved; /* the inputs as they were approved; NULL if nobody was asked */

    struct engine_choice choice;
    struct image image;
    struct sandbox_command command;
    struct warm_up warm_up;
    struct vm *vm;
    struct guest guest;
    struct egress egress;
    struct manifest baseline; /* for `changes` */
    int64_t cpu_before;       /* the VM's CPU time when the command started */
};

/* Steps of supervisor.c that a session repeats when it resumes after a save. */
struct vm_spec sandbox_vm_spec(const struct sandbox *sandbox);
MUST_CHECK int sandbox_open_egress(struct sandbox *sandbox, struct error *err);

static inline struct copier sandbox_copier(struct sandbox *sandbox)
{
    return (struct copier){.guest = &sandbox->guest,
                           .filter.exclude = sandbox->request.exclude,
                           .budget.limit = sandbox->request.vm_size.disk,
                           .user = sandbox->command.user,
                           .links = {sandbox->request.policy, sandbox->tool != NULL},
                           .quiesce = sandbox->guest.command_started};
}
