/* Landlock: denies every path that is not named, and TCP and outside signals where it can. */
#pragma once

#include "vmm/jail/jail.h"

/* Returns a rule set that allows nothing, or only signals to processes outside it. */
MUST_CHECK int landlock_deny_all(bool may_signal, struct error *err);

/* Returns a rule set that allows reading and running `program` (if not -1) and the spec's paths. */
MUST_CHECK int landlock_prepare(const struct jail_spec *spec, int program, struct error *err);

/* Needs no_new_privs. */
MUST_CHECK int landlock_enter(int rules, struct error *err);
