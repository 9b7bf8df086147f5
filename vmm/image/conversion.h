/* One run of the jailed converter, from the supervisor's side. The converter is not trusted. */
#pragma once

#include "vmm/image/import.h"
#include "vmm/image/reference.h"

enum conversion_source {
    FROM_FOLDER,
    FROM_ARCHIVE,
    FROM_REGISTRY,
    FROM_CHANGES,
};

struct conversion {
    enum conversion_source source;
    const struct image_reference *reference;
    const struct image_options *options;
    int input;         /* the folder, the archive or the layer of changes */
    int base;          /* the image under the changes */
    const char *known; /* a manifest digest that need not be pulled again, or NULL */
    int cancel;        /* ends a pull with ERROR_INTERRUPTED once it is readable; or -1 */
};

/* Writes the image into the empty file `output`. Returns the converter's answer, whose members
 * are still to be checked. By then no other process holds `output`. */
MUST_CHECK json_object *conversion_run(const struct conversion *job, int output, struct error *err);
