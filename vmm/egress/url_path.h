/* The paths of requests, as rules match them. */
#pragma once

#include <stdbool.h>

#include "vmm/base/macros.h"

/* Normalises the `size` bytes of a path that starts with a slash (RFC 3986, 6.2.2) into `out`,
 * which has room for size + 1. False for a broken escape or an escaped NUL. */
MUST_CHECK bool url_path_normalise(const char *path, size_t size, char *out);

/* Whether a normalised path matches `pattern`, in which '*' is any text. A path that servers
 * interpret in different ways never matches. The exception is an escaped slash, if the pattern has
 * one too. */
bool url_path_matches(const char *pattern, const char *path);
