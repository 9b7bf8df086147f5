/* The paths of requests, as rules match them. */
#pragma once

#include <stdbool.h>

#include "vmm/base/macros.h"

/* Normalises the `size` bytes of a path that starts with a slash (RFC 3986, 6.2.2) into `out`,
 * which has room for size + 1. False if it does not start so. */
MUST_CHECK bool url_path_normalise(const char *path, size_t size, char *out);

/* A normalised path as the most lenient server reads it: fully decoded, with no repeated slash and
 * no dot segment. Free it with free(). */
MUST_CHECK char *url_path_simplify(const char *path);

/* Whether a normalised path matches `pattern`, in which '*' is any text. It does not if some server
 * could read it as a path that lies outside the pattern. */
bool url_path_matches(const char *pattern, const char *path);
/* If that is the only reason why it does not match, says what is ambiguous. Otherwise NULL. */
const char *url_path_ambiguity(const char *pattern, const char *path);
