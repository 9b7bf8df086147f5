#pragma once

#include <limits.h>

#include "vmm/copy/copy_path.h"

/* Where a place really is, by the kernel's account of its descriptor. A pipe is "(a pipe)", which
 * lies in no folder. One that could not be opened goes by its name. Fails with errno. */
MUST_CHECK bool copy_path_real(const struct copy_path *copy_path, char path[PATH_MAX]);
