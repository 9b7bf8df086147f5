/* Gathers the facts that a decision rests on. It starts nothing and fetches nothing. */
#pragma once

#include "vmm/supervisor/sandbox.h"

struct policy_input {
    struct policy_request question; /* all but the history */
    const char *override;           /* see tool_call_override() */

    /* What would stop the task even if it is allowed; it has a code if there is one. A denial is
     * the better answer, since it says nothing about what this host has. */
    struct error deferred_error;
    bool bad_input; /* the obstacle is the tool's input */

    struct sandbox *sandbox;
    struct policy_copy *copies;
    json_object *texts; /* holds the question's paths */
};

/* Makes the request's `input_file`, if it has one, the tool's input. The audit log is open. A file
 * that the policy does not grant stays unread, since the log records the input before the decision.
 * policy_input_gather() reports any failure. */
void policy_input_read_input_file(struct sandbox *sandbox);

/* Also gives the task its tool, engine, image and command, as far as they can be had. */
MUST_CHECK int policy_input_gather(struct policy_input *policy_input, struct sandbox *sandbox,
                                   struct error *err);
void policy_input_free(struct policy_input *policy_input);

void policy_input_defer_error(struct policy_input *policy_input, const struct error *err);
/* Completes the task's command from its image, which is open. */
MUST_CHECK int policy_input_resolve_command(struct sandbox *sandbox, struct error *err);
