/* Copies of one task that would replace each other. Folders may merge, but no file may be lost. */
#pragma once

#include "vmm/copy/report.h"

/* Before the VM starts, by their paths alone: two inputs, or two outputs, with one destination.
 * `changes` is one more output, or NULL. These three functions fail with ERROR_BAD_USAGE. */
MUST_CHECK int collisions_check_input_paths(const struct copy_path *inputs, size_t count,
                                            const char *workdir, bool folders_merge,
                                            struct error *err);
MUST_CHECK int collisions_check_output_paths(const struct copy_path *outputs, size_t count,
                                             const struct copy_path *changes, struct error *err);
/* After the copies in, by what they held and where the guest's links took them. */
MUST_CHECK int collisions_check_inputs(const struct copy_report *inputs, size_t count,
                                       struct error *err);

/* Whether one of the `earlier` outputs wrote the host's file that is `path` within `output`. */
bool collisions_is_output(const struct copy_report *earlier, size_t count,
                          const struct copy_path *output, const char *path);
