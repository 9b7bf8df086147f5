/* Writes changes as `git diff --binary --full-index --no-renames` does. */
#pragma once

#include "vmm/patch/selection.h"

/* `git apply` refuses a larger patch. */
#define PATCH_SIZE_MAX (1023 * MIB - 1)

/* `prefix` goes before each path. `fd` is an empty file in the state folder. */
MUST_CHECK int format_patch(const struct selection *selection, const char *prefix, bool sha256,
                            int fd, struct error *err);
