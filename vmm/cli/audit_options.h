/* The options with which a command finds the audit log. */
#pragma once

#include "vmm/base/options.h"
#include "vmm/policy/policy.h"

#define WHICH_LOG                                                                                  \
    "\nFILE defaults to $MAYFLY_AUDIT, then the policy's, then audit.jsonl in the state folder.\n" \
    "Its rotated files are read with it.\n"

extern const struct option_row audit_options[];

/* `operand` may name the log, or be NULL. *policy is set if one was given, and `settings` then
 * borrows from it. */
MUST_CHECK int audit_options_find_log(const char *operand, struct policy **policy,
                                      struct audit_settings *settings, struct error *err);
