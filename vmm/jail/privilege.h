/* Drops ids and capabilities, and lowers resource limits. For a child before exec. */
#pragma once

#include "vmm/jail/jail.h"

#define NOBODY 65534U

/* Root switches to an id derived from `host_pid`, which no other process on the host shares. Other
 * users keep their ids. All capabilities are dropped permanently. The number of threads is limited
 * only where the kernel counts the jail's separately: under that id, or in a user namespace. */
MUST_CHECK int privilege_drop(uid_t owner, pid_t host_pid, bool namespaces, struct error *err);

/* Drops every capability of the calling thread but those in `mask`, and forbids gaining any. */
MUST_CHECK int privilege_keep_only(uint32_t mask, struct error *err);

MUST_CHECK int privilege_limit_resources(const struct jail_spec *spec, struct error *err);
