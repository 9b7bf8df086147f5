/* Packs a step's files as a tar for the converter, or only hashes them for the step cache. */
#pragma once

#include "vmm/base/sha256.h"
#include "vmm/image/build/context.h"
#include "vmm/protocol/tree.h"

struct packer {
    int output; /* an empty file, borrowed; or -1 to hash */
    int cancel;
    uint64_t size_max;

    struct sha256 content; /* without `output`: of the tar, with no times in it */
    /* Of each file's inode and times. Equal stamps show that what was packed is what was hashed. */
    struct sha256 stamp;

    struct buffer pending;
    uint64_t size;
    uint64_t entries;
    void *links;
    struct tree_path path;
    bool is_whole_context; /* the source that is being added */
};
/* A `size_max` of 0 is the usual limit on an image. */
MUST_CHECK struct packer *packer_new(int output, int cancel, uint64_t size_max);
void packer_free(struct packer **packer);
#define SCOPED_PACKER SCOPED(packer_free)

/* Each of these adds one source under `name`, which is NUMBER/NAME, with root as its owner. */

/* Leaves out what is ignored, sockets and devices. Links within a folder stay links. */
MUST_CHECK int packer_add_context(struct packer *packer, const char *name,
                                  const struct build_context *context, const char *path,
                                  struct error *err);
MUST_CHECK int packer_add_file(struct packer *packer, const char *name, int file, mode_t mode,
                               struct error *err);
MUST_CHECK int packer_finish(struct packer *packer, struct error *err);
