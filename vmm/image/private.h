/*
 * Images that belong to one owner, such as a server's key. Make one by setting `owner` in struct
 * image_options. Each owner has its own names and its own build cache. image_open() never finds
 * these images, under any name.
 */
#pragma once

#include "vmm/image/image.h"

/* Fails with ERROR_IMAGE_NOT_FOUND unless `owner` has an image of that name. */
MUST_CHECK int image_private_open(struct image *image, const char *owner, const char *name,
                                  struct error *err);
MUST_CHECK int image_private_remove(const char *owner, const char *name, struct error *err);
/* An array of the owner's records, by name. Each has "name", "digest", "size" and "created". */
MUST_CHECK json_object *image_private_list(const char *owner, struct error *err);
/* The bytes that count against the owner's quota: the files of its images and of its build cache,
 * each once, less the layers of `default` and of the images that have no owner. */
MUST_CHECK int image_private_usage(const char *owner, uint64_t *bytes, struct error *err);
