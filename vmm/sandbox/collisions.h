/* Copies of one task that would replace each other. Folders may merge, but no file may be lost. */
#pragma once

#include "vmm/sandbox/command.h"
#include "vmm/sandbox/result.h"

/* Before the VM starts, by their paths alone: two inputs, or two outputs, with one destination.
 * `command` is NULL if the image is not here yet. These two fail with "bad_usage". */
MUST_CHECK int collisions_check_request(const struct sandbox_request *request,
                                        const struct task_command *command, struct error *err);
/* After the copies in, by what they held and where the guest's links took them. */
MUST_CHECK int collisions_check_inputs(const struct copy_report *inputs, size_t count,
                                       struct error *err);

/* Whether one of the `earlier` outputs wrote the host's file that is `path` within `output`. */
bool collisions_is_output(const struct copy_report *earlier, size_t count,
                          const struct place *output, const char *path);
