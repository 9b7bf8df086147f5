/* Writing an image as an OCI archive. */
#pragma once

#include "vmm/image/import.h"

/* To a file, or to standard output if `path` is "-". A regular file is replaced only once the
 * archive is whole. Of the options, it uses `owner` and `show_progress`. */
MUST_CHECK int image_export(const char *name, const char *path, const struct image_options *options,
                            struct error *err);
