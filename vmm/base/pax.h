/* Writes a pax archive (POSIX.1-2017, "pax Interchange Format"), for programs
 * that should not link a tar library. */
#pragma once

#include <sys/stat.h>

#include "vmm/base/buffer.h"

struct pax_entry {
    const char *path;
    struct stat info;
    const char *target;              /* of a symbolic link */
    const char *hard_link;           /* an earlier entry's path, or NULL */
    const struct buffer *attributes; /* from pax_add_attribute() */
};

MUST_CHECK int pax_add_attribute(struct buffer *attributes, const char *name, const void *value,
                                 size_t size, struct error *err);
/* Adds an entry that has no content. Use pax_add_file() for a non-empty regular file, unless it is
 * a hard link. */
void pax_add_entry(struct buffer *out, const struct pax_entry *entry);

/* Called after each piece of content is added, so that the archive can be sent on. */
typedef int pax_drain(void *context, struct error *err);
/* Adds a regular file and its content. Holes are left out, in GNU tar's sparse format 0.1. */
MUST_CHECK int pax_add_file(struct buffer *out, const struct pax_entry *entry, int fd,
                            pax_drain *drain, void *context, struct error *err);

void pax_end(struct buffer *out);
