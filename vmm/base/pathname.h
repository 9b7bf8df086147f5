/* Paths as text. */
#pragma once

#include <limits.h>
#include <stdbool.h>

#include "vmm/base/macros.h"

/* Joins a relative `path` to the absolute `base`, and folds ".", ".." and repeated slashes without
 * looking at any file. False if the result does not fit. */
MUST_CHECK bool pathname_fold(const char *base, const char *path, char out[PATH_MAX]);

/* Like realpath(), but the path need not exist. The missing part is appended to the resolved part,
 * as by pathname_fold(). */
MUST_CHECK bool pathname_resolve(const char *path, char out[PATH_MAX]);

/* Whether `path` is `folder` or lies below it. Both are absolute and folded. */
bool pathname_is_within(const char *path, const char *folder);

/* What follows the last slash. */
const char *pathname_last(const char *path);
