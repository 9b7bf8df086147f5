/* Starts sandboxes from saved VMs, for the commands that resume, wake and fork. */
#pragma once

#include "vmm/base/options.h"
#include "vmm/sandbox/saved.h"

/* What those commands have in common. */
struct resume_options {
    const char *policy_file;
    const char *engine;       /* NULL for the one that it last ran on */
    struct saved_order order; /* its lifetime is 0 unless one was given */
};
extern struct resume_options resume_options;
/* --policy alone, and with the options for a start. */
extern const struct option_row resume_policy_option[];
extern const struct option_row resume_start_options[];

/* Opens the sandbox that `word` names, if the caller's policy allows. */
MUST_CHECK int resume_find(struct sandbox_entry *entry, const char *word, struct error *err);
/* Wakes a sandbox if it is idle, and keeps it awake until this process ends. `policy` is the
 * caller's, or NULL. */
MUST_CHECK int resume_wake(struct sandbox_entry *entry, const struct policy *policy, int cancel,
                           struct error *err);
/* Starts a copy of `entry` from its open `origin`. The copy belongs to no API key. */
MUST_CHECK int resume_copy(const struct sandbox_entry *entry, const struct origin_vm *origin,
                           char id[SANDBOX_ID_SIZE], struct error *err);
/* Says on stderr why a copy of `entry` has no memory, unless that was asked for. */
void resume_note_no_memory(const struct sandbox_entry *entry);
