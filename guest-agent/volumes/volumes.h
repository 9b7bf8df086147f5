/* The guest's volumes. Each is an ext4 file system in a partition of /dev/vdc. */
#pragma once

#include "vmm/protocol/link.h"

/* mounts.c: serves FRAME_VOLUMES. `scratch` is a folder on the scratch disk. */
MUST_CHECK int volumes_serve(struct link *link, const struct frame *frame, int scratch,
                             struct error *err);
/* The root folder of a volume that is mounted, borrowed; -1 if there is none with that id. */
int volumes_root(const char *id);

/* files.c: serves FRAME_VOLUME_FILE, up to its DONE. */
MUST_CHECK int volume_file_serve(struct link *link, json_object *request, struct error *err);

/* overlay.c: makes a block device that reads as `origin`, and keeps what is written to it in an
 * unnamed file in `scratch`. Fails with -1 and errno. */
MUST_CHECK int overlay_make(const char *name, dev_t origin, uint64_t size, int scratch,
                            dev_t *device);
