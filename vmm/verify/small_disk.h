/* A small file system that a check may fill: a tmpfs, in a mount namespace of its own. */
#pragma once

#include "vmm/base/child.h"
#include "vmm/base/error.h"

#define SMALL_DISK_SIZE (16 * MIB)

/* Starts a process, `holder`, which mounts the tmpfs on `mount_point`. Only processes in its
 * namespace see the mount. Destroying the holder frees it. Fails if the host forbids such
 * namespaces. */
MUST_CHECK int small_disk_mount(struct child *holder, const char *mount_point, struct error *err);
/* Joins the holder's namespaces. For a new child, before exec. */
MUST_CHECK int small_disk_enter(const struct child *holder);
/* Fills the tmpfs until only `left` bytes are free, as another program might. */
MUST_CHECK int small_disk_fill(const struct child *holder, const char *mount_point, uint64_t left,
                               struct error *err);
