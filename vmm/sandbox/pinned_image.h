/*
 * The image in a sandbox's folder: its root in STORE_IMAGE, and each layer under its layer_name().
 * They are hard links where they can be, so a sandbox or a snapshot outlives its image's removal.
 */
#pragma once

#include "vmm/sandbox/store.h"

/* Links an image's open files into a new folder. `layers` may be left out. Returns false if a file
 * could not be linked: one that ships with mayfly may be root's, or on another file system. */
bool pinned_image_link(int root, const struct layer_files *layers, int folder);
/* Links the layers that the folder lacks from the image store, as far as it can. The recorder does
 * this, since the confined server would have to ask its spawner for each link. */
void pinned_image_link_stored(int folder);

/* Makes sure that `folder` has the image of `spec`. What it lacks is linked from another sandbox,
 * or else copied from `root` and `layers`. Those may come from a subverted supervisor, and other
 * sandboxes will share the result. So they are never linked, and the copies are checked. */
MUST_CHECK int pinned_image_complete(json_object *spec, int root, const struct layer_files *layers,
                                     int folder, struct error *err);

/* These two do nothing if the folder has no image. */
MUST_CHECK int pinned_image_share(int from, int to, struct error *err);
MUST_CHECK int pinned_image_sync(int folder, struct error *err);

/* What the image adds to the size of a saved folder. An image that an import brought counts whole.
 * A file of a key's own image counts once it has left the image store and so that store's quota. It
 * is then split among the folders that link it. */
uint64_t pinned_image_size(int folder, json_object *spec);

/* Opens the image of a paused sandbox or a snapshot. Close `image` after a failure too. */
MUST_CHECK int pinned_image_open(const struct sandbox_entry *entry, struct image *image,
                                 struct error *err);
