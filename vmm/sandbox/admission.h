/* Decides whether a request gets a VM, from the policy, the task's history and approval. */
#pragma once

#include "vmm/sandbox/sandbox.h"

/*
 * On success the engine is chosen, the request has its limits, and the decision to allow it is in
 * the audit log, though not yet synced. Unless this is a dry run, the image is open and the command
 * resolved too. A refusal sets sandbox->failure.
 */
MUST_CHECK int admit(struct sandbox *sandbox, struct error *err);
/* If admit() has set sandbox->admission, it has only asked for approval. This waits for that. */
MUST_CHECK int admit_once_approved(struct sandbox *sandbox, struct error *err);
/* Returns when admit_once_approved() would not wait. */
void admit_await_answer(const struct sandbox *sandbox);
/* For a key's call whose command was never sent: takes it out of its task's history again. */
void admit_withdraw(const struct sandbox *sandbox);
void admission_free(struct admission **admission);
/* Call after the inputs are copied in. Denies the run if they differ from what was approved. */
MUST_CHECK int admit_copied_inputs(struct sandbox *sandbox, struct error *err);

/* Decides and records only whether the policy grants the request's host paths, for `mayfly cp`. */
MUST_CHECK int admit_copies(struct sandbox *sandbox, struct error *err);
/* Decides the `max_output` and the webhook of a command in a session. It is recorded only if it is
 * a denial, or grants a webhook or more than the default output. */
MUST_CHECK int admit_command(struct sandbox *sandbox, struct error *err);
MUST_CHECK int admit_record_denial(struct sandbox *sandbox, const char *rule,
                                   const struct error *reason, struct error *err);

/* Once the task of the saved sandbox `spec` may run no more commands, its files may not be exported
 * or given to another task either. A denial is recorded. */
MUST_CHECK int admit_saved_files(struct sandbox *sandbox, json_object *spec, struct error *err);
