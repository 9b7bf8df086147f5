/* A saved sandbox's image is often a hard link to a file that others can write. Hashing it at each
 * start would be slow, so the spec holds its size and its time of modification. */
#pragma once

#include <sys/stat.h>

#include "vmm/base/json.h"

void image_stamp_set(json_object *spec, const struct stat *info);
bool image_stamp_holds(json_object *spec, const struct stat *info);
/* Hashes `image` unless the stamp holds, and fails with ERROR_BAD_SNAPSHOT if it has changed. */
MUST_CHECK int image_stamp_check(json_object *spec, int image, struct error *err);
