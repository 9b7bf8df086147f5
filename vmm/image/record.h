/*
 * An image's record: the JSON that names its files and holds its settings (settings.h).
 *
 * "digest" is that of its root, and "size" counts the root and the layers. Version 2 adds "layers",
 * an array of {"digest", "size"} from the bottom up. A pulled layer also has a "source" (pull.c).
 */
#pragma once

#include "vmm/image/image.h"
#include "vmm/image/settings.h"

#define IMAGE_RECORD_VERSION 2

/* Reads a record into `image`, leaving its files alone. */
MUST_CHECK int image_record_load(struct image *image, int fd, struct error *err);
/* Sets the members of `image` from its record. */
MUST_CHECK int image_record_read(struct image *image, struct error *err);

/* A copy of "layers". In version 1, the root is the only layer. A NULL record has none. */
MUST_CHECK json_object *image_record_layers(json_object *record);
/* The "size" of a record or of one of its layers, or 0. */
uint64_t image_record_size(json_object *record);
