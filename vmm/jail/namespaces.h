/* The jail's namespaces: no network, no other process, and a root that holds only what is named. */
#pragma once

#include "vmm/jail/jail.h"

/* The flags for clone(). Root makes no user namespace: it leaves root by changing its ids. */
unsigned long namespaces_clone_flags(uid_t owner);

/* Sets up the new namespaces from inside. `owner` and `group` are the ids outside them. */
MUST_CHECK int namespaces_set_up(const struct jail_spec *spec, uid_t owner, gid_t group,
                                 struct error *err);

/* Sets the error, from errno, for a clone() with those flags that has failed. The code is
 * ERROR_LAYER_FORBIDDEN if the host does not allow namespaces, and not if it has run out of them.
 */
int namespaces_clone_failed(uid_t owner, struct error *err);
