/* Decides whether a request gets a VM, from the policy, the task's history and approval. */
#pragma once

#include "vmm/sandbox/sandbox.h"

/*
 * On success the engine is chosen, the request has its limits, and the decision to allow it is in
 * the audit log, though not yet synced. Unless this is a dry run, the image is open and the command
 * resolved too. A refusal sets sandbox->failure.
 */
MUST_CHECK int admit(struct sandbox *sandbox, struct error *err);
/* Call after the inputs are copied in. Denies the run if they differ from what was approved. */
MUST_CHECK int admit_copied_inputs(struct sandbox *sandbox, struct error *err);
/* Call before a session is given more work: a later call in its task may have made a sequence rule
 * forbid it. Then this records the denial and fails with ERROR_DENIED. The session stays open. */
MUST_CHECK int admit_more(struct sandbox *sandbox, struct error *err);
