/* The part of a decision that depends on what the task has already called. */
#pragma once

#include "vmm/policy/decide.h"

/* The policy key that makes this call's verdict depend on a history, or NULL. */
const char *sequence_key_needing_task(const struct policy *policy, const struct tool *tool);
/* Only ever makes `decision` stricter. `tool` is NULL for a command, and `history` for no task. */
void decide_by_history(const struct policy *policy, const struct tool *tool,
                       const struct history *history, struct decision *decision);
/* The same for a further request in an open session, which is already in `history`. Call caps do
 * not apply. */
void decide_open_session(const struct policy *policy, const struct history *history,
                         struct decision *decision);
