/* Where an image's files come from: the supervisor (a folder or a registry), or an archive. */
#pragma once

#include "vmm/image/convert/converter.h"

struct source {
    /* What goes before a digest's digits to name a manifest's file, or another blob's. */
    const char *manifests;
    const char *blobs;

    /* For an archive. Without one, `members` has no root. */
    struct blob archive; /* all of it: plain, and able to seek */
    struct rootfs members;
    const char *top; /* the folder in it that holds the image */
};

void source_close(struct source *source);
#define SCOPED_SOURCE SCOPED(source_close)

/* Makes `fd` plain and able to seek, copying it if need be. */
MUST_CHECK int source_take_archive(struct source *source, struct converter *converter, int fd,
                                   struct error *err);
/* Lists the archive, unless it is plainly a root file system. */
MUST_CHECK int source_list_archive(struct source *source, struct error *err);

/* Returns 1, or 0 if there is no such file. */
MUST_CHECK int source_open(struct source *source, const char *name, struct blob *blob,
                           struct error *err);
/* The same, for a whole document. */
MUST_CHECK int source_read(struct source *source, const char *name, struct buffer *text,
                           struct error *err);
