/* Writes a stored layer as an OCI layer (image-spec, layer.md). */
#pragma once

#include "vmm/base/pax.h"
#include "vmm/image/convert/rootfs.h"

struct layer_tar {
    struct node *root; /* of the layer, read with SQUASH_VERBATIM */
    /* A byte for each inode number. A regular file is left out unless its byte is set. */
    const struct buffer *live;
    struct buffer *out;
    pax_drain *drain; /* called as `out` grows */
    void *context;
};

/* Equal arguments give equal bytes. */
MUST_CHECK int layer_tar_write(const struct layer_tar *tar, struct error *err);
