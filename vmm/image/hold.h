/*
 * Keeps an open image's files in the store, even once no record names them.
 *
 * Most users of an image need only its descriptors. A server's build also needs the files' names,
 * since the server and its spawner pass each other records. A hold is a shared lock on the image's
 * root, so it ends when the image is closed or its process dies.
 */
#pragma once

#include "vmm/image/image.h"

/* On a file system that has no locks, this does nothing. */
void image_hold(const struct image *image);

/* Adds the digests of the held images' files to the keys of `used`. */
void image_hold_list(json_object *used);
