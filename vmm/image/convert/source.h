/* Where an image's files come from: the supervisor (a folder or a registry), or an archive. */
#pragma once

#include "vmm/image/convert/converter.h"

struct source {
    /* File name prefixes for manifests and for other blobs. A digest's hex digits follow. */
    const char *manifests;
    const char *blobs;
    bool lists_layers; /* a manifest's layers go in the answer, and are not applied */

    /* For an archive. Without one, `members` has no root. */
    struct blob archive; /* the whole archive, uncompressed and seekable */
    struct rootfs members;
    const char *top; /* the folder in it that holds the image */
};

void source_close(struct source *source);
#define SCOPED_SOURCE SCOPED(source_close)

/* Uses `fd` as the archive. If it is compressed or not seekable, it is first unpacked into
 * CONVERTER_COPY. */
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
