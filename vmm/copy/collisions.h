/* Detects copies that would overwrite each other. Folders may merge, but no file may be lost. */
#pragma once

#include "vmm/copy/report.h"

/* Before the VM starts, these find two inputs, or two outputs, with the same destination path.
 * `changes` is one more output, or NULL. All three check functions fail with ERROR_BAD_USAGE. */
MUST_CHECK int collisions_check_input_paths(const struct copy_path *inputs, size_t count,
                                            const char *workdir, bool folders_merge,
                                            struct error *err);
MUST_CHECK int collisions_check_output_paths(const struct copy_path *outputs, size_t count,
                                             const struct copy_path *changes, struct error *err);
/* After the inputs are copied: compares their entries, at the paths that the guest's links led
 * to. */
MUST_CHECK int collisions_check_inputs(const struct copy_report *inputs, size_t count,
                                       struct error *err);

/* Whether one of the `earlier` outputs wrote the host's file that is `path` within `output`. */
bool collisions_is_output(const struct copy_report *earlier, size_t count,
                          const struct copy_path *output, const char *path);
