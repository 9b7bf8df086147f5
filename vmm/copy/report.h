/* How one copy, in or out, went. */
#pragma once

#include "vmm/copy/copy_path.h"
#include "vmm/copy/manifest.h"

struct copy_report {
    const struct copy_path *copy_path; /* NULL if the task ended before this copy */
    struct manifest manifest;
    struct error error; /* has a code if the copy is not whole */
    bool hides_names;   /* those in the manifest are text that the caller must not see */
};
