/* The files of an image that is on its way into the store. */
#pragma once

#include "vmm/image/image.h"
#include "vmm/image/reference.h"

/* Bytes that the store keeps under their digest. */
struct image_file {
    int fd; /* borrowed */
    uint64_t offset;
    uint64_t size;
    struct sha256_digest hash;
    char source[2 * SHA256_SIZE + 1]; /* of a pulled layer (pull.c); otherwise empty */
    bool is_new;                      /* a converter has just made it */
};

struct image_files {
    size_t count;
    struct image_file layers[LAYERS_MAX];
    struct image_file root; /* the only layer again, or the stack file */
    /* The scratch files that hold what is new, or -1. These two are owned. */
    int output;
    int stack_file;
};
#define IMAGE_FILES_NONE ((struct image_files){.output = -1, .stack_file = -1})

void image_files_close(struct image_files *files);
#define SCOPED_IMAGE_FILES SCOPED(image_files_close)

/* Lists the files of an open image, which must outlive the list. IMAGE_NONE has none. */
MUST_CHECK int image_files_borrow(struct image_files *files, const struct image *image,
                                  struct error *err);
/* Sets the root, once the layers are complete. The mask's ranges are in `output`, and are checked.
 */
MUST_CHECK int image_files_finish(struct image_files *files, uint64_t mask_offset,
                                  size_t mask_count, struct error *err);
/* Sets "digest", "size" and "layers". */
void image_files_describe(const struct image_files *files, json_object *record);

/* Sets the hash from the bytes. Unless `copy` is -1, it also writes them there, if there is room.
 * Fails with errno. */
MUST_CHECK int image_file_hash(struct image_file *file, int copy);
/* Reads the bytes, and says whether they have their hash. */
bool image_file_is_intact(const struct image_file *file);
