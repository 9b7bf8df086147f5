/* An instruction's flags, expanded and checked. */
#pragma once

#include "vmm/image/build/dockerfile.h"
#include "vmm/image/build/expand.h"

/*
 * Returns an object with a member for each flag that was given: a boolean for `link` and `unpack`,
 * a number for those of HEALTHCHECK (durations are nanoseconds), and otherwise a string.
 *
 * Each --mount is in the array "mounts", as {type, target, source, from, id, env, read_only,
 * required, uid, gid, mode, size}. The type is "bind", "cache", "secret" or "tmpfs".
 *
 * While only the syntax is checked, a value that depends on a variable is left out.
 */
MUST_CHECK json_object *flags_read(const struct instruction *instruction,
                                   const struct expander *expander, struct error *err);
