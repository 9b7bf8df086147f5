#pragma once

#include <limits.h>

#include "vmm/copy/copy_path.h"

/* The real host path of a copy path, read from its descriptor's link in /proc. A pipe gives "(a
 * pipe)" and an inline file "(the caller)", which lie in no folder. A path that could not be opened
 * is resolved by name. Fails with errno. */
MUST_CHECK bool copy_path_real(const struct copy_path *copy_path, char path[PATH_MAX]);
