/* A policy that a program gives as a line of JSON, and not as a file. */
#pragma once

#include <limits.h>

#include "vmm/base/error.h"

/* Reads one line from `fd`, and stores it in the state folder under its hash. Its relative paths
 * start at the working folder. The file stays, since the audit log names it and `policy suggest`
 * reads it. It is not yet checked as a policy. */
MUST_CHECK int inline_policy_store(int fd, char path[PATH_MAX], struct error *err);
