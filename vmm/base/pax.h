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

/* Readers bound a header's size. Holes after this many data extents must be written as zeros. */
#define PAX_EXTENTS_MAX 10000

/* The extents of a file that hold data, in order. The last one ends where the file does. */
struct pax_map {
    struct buffer text;
    size_t count;
    uint64_t size; /* of all extents */
};
void pax_map_add(struct pax_map *map, uint64_t start, uint64_t end);
void pax_map_free(struct pax_map *map);
#define SCOPED_PAX_MAP SCOPED(pax_map_free)

/* For content that is in no file. Between the two calls, append the bytes of the map's extents. */
void pax_begin_file(struct buffer *out, const struct pax_entry *entry, const struct pax_map *map);
void pax_end_file(struct buffer *out, uint64_t size);

void pax_end(struct buffer *out);
