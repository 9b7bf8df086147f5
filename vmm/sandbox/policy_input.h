/* Gathers the input for a policy decision. It starts no VM and pulls no image. */
#pragma once

#include "vmm/sandbox/sandbox.h"

struct policy_input {
    struct policy_request question; /* all but the history */
    const char *override;           /* see tool_call_override() */

    /* An error that would stop the run even if the policy allows it; its code is 0 if there is
     * none. A denial is reported in preference, since that reveals nothing about what this host
     * has. */
    struct error deferred_error;
    bool bad_input; /* `deferred_error` is about the tool's input */

    struct sandbox *sandbox;
    struct policy_copy *copies;
    json_object *texts; /* owns the path strings in `question` */
};

/* Reads the request's `input_file` as the tool's input, and adds its `env_files` to its variables.
 * The audit log must be open. A file that the policy does not grant is not read, because the log
 * records the request before the decision. policy_input_gather() reports any failure. */
void policy_input_read_host_files(struct sandbox *sandbox);

/* Also sets the sandbox's tool, engine, image and command, as far as they are available. */
MUST_CHECK int policy_input_gather(struct policy_input *policy_input, struct sandbox *sandbox,
                                   struct error *err);
/* Only the part about host paths. Set `sandbox` and an empty `texts` first. */
MUST_CHECK int policy_input_gather_copies(struct policy_input *policy_input, struct error *err);
void policy_input_free(struct policy_input *policy_input);

void policy_input_defer_error(struct policy_input *policy_input, const struct error *err);
/* Completes the sandbox's command from its image, which must be open. */
MUST_CHECK int policy_input_resolve_command(struct sandbox *sandbox, struct error *err);
