/* The outcome of one copy, in or out. */
#pragma once

#include "vmm/copy/copy_path.h"
#include "vmm/copy/manifest.h"

struct copy_report {
    const struct copy_path *copy_path; /* NULL if the run ended before this copy */
    struct manifest manifest;
    struct error error; /* has a code if the copy is incomplete */
    bool hides_names;   /* the caller must not see the manifest's names */
};

/* The guest's path from which the manifest's paths start. */
static inline const char *copy_report_root(const struct copy_report *report)
{
    return report->copy_path->patch && report->manifest.root ? report->manifest.root
                                                             : report->copy_path->guest;
}
