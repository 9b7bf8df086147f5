/*
 * Changes to a key's private images (vmm/image/private.h). The server can only read the image
 * store, and cannot start the converter, so the spawner makes them. It never changes an image that
 * has no owner.
 *
 * The builder needs no calls from here: the linker sends its steps the same way (image_calls.c).
 */
#pragma once

#include "vmm/image/step.h"

/* These are as in vmm/image. Of the options they use `owner`, `quota`, `cancel`, and a pull's user
 * and password. */

MUST_CHECK int private_images_apply(struct image *image, const struct image *parent,
                                    const struct image_step *step,
                                    const struct image_options *options, struct error *err);
MUST_CHECK int private_images_find(struct image *image, const char *key,
                                   const struct image_options *options, struct error *err);
MUST_CHECK int private_images_give_name(const char *name, const struct image *image,
                                        const struct image_options *options, struct error *err);
/* Opens what it has pulled. Some policy must allow the pull. */
MUST_CHECK int private_images_pull(struct image *image, const char *name,
                                   const struct image_options *options, struct error *err);
MUST_CHECK int private_images_remove(const char *owner, const char *name, struct error *err);

/* In the spawner: carries out the request in `file`. Returns a file with the answer. */
MUST_CHECK int private_images_serve(int file, int input, int cancel, struct error *err);
