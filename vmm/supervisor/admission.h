/* Everything between a request and its VM: the policy, the task's history, and approval. */
#pragma once

#include "vmm/supervisor/sandbox.h"

/*
 * On success the engine is chosen, the request has its limits, and the decision to allow it is in
 * the audit log, though not yet synced. Unless this is a dry run, the image is open and the command
 * resolved too. A refusal sets task->failure.
 */
MUST_CHECK int admit(struct sandbox *sandbox, struct error *err);
/* After the inputs were copied in: denies the task if they are not what was approved. */
MUST_CHECK int admit_copied_inputs(struct sandbox *sandbox, struct error *err);
/* Before a session is given more to do: its task may since have made a call that rules that out.
 * Fails with ERROR_DENIED, on record, and the session goes on. */
MUST_CHECK int admit_more(struct sandbox *sandbox, struct error *err);
