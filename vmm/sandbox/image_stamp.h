/* A saved sandbox's image is often hard links to files that others can write. Hashing them at each
 * start would be slow, so the spec holds their sizes and their times of modification. */
#pragma once

#include <sys/stat.h>

#include "vmm/image/image.h"

struct file_stamp {
    int64_t size;
    int64_t seconds;
    int64_t nanoseconds;
};

struct image_stamp {
    struct file_stamp root;
    size_t layer_count;
    struct file_stamp layers[LAYERS_MAX];
};

struct file_stamp file_stamp_of(const struct stat *info);
/* Fails with -1 and errno. */
MUST_CHECK int image_stamp_take(struct image_stamp *stamp, const struct image *image);

void image_stamp_set(json_object *spec, const struct image_stamp *stamp);
bool image_stamp_holds(json_object *spec, const struct image_stamp *stamp);
/* Hashes the image unless the stamp holds, and fails with ERROR_BAD_SNAPSHOT if it has changed. */
MUST_CHECK int image_stamp_check(json_object *spec, const struct image *image, struct error *err);
