/*
 * The image in a sandbox's folder: its root in STORE_IMAGE, and each layer under its layer_name().
 * They are hard links where they can be, so a sandbox or a snapshot outlives its image's removal.
 */
#pragma once

#include "vmm/sandbox/store.h"

/* Links an open image into a new folder. Returns false if a file could not be linked: one that
 * ships with mayfly may be root's, or on another file system. */
bool pinned_image_link(const struct image *image, int folder);

/* Makes sure that `folder` has the image of `spec`. What it lacks is linked from another sandbox,
 * or else copied from `root` and `layers`. Those may come from a subverted supervisor, and other
 * sandboxes will share the result. So they are never linked, and the copies are checked. */
MUST_CHECK int pinned_image_complete(json_object *spec, int root, const struct layer_files *layers,
                                     int folder, struct error *err);

/* These three do nothing if the folder has no image. */
MUST_CHECK int pinned_image_share(int from, int to, struct error *err);
MUST_CHECK int pinned_image_sync(int folder, struct error *err);
uint64_t pinned_image_size(int folder);

/* Opens the image of a paused sandbox or a snapshot. Close `image` after a failure too. */
MUST_CHECK int pinned_image_open(const struct sandbox_entry *entry, struct image *image,
                                 struct error *err);
