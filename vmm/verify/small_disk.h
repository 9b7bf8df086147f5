/* A small file system that a check may fill: a tmpfs, in a mount namespace of its own. */
#pragma once

#include "vmm/base/child.h"
#include "vmm/base/error.h"

#define SMALL_DISK_SIZE (16 * MIB)

/* Mounts it on the folder `point`, where only `holder`, a new process, and those that join it see
 * it. Destroying the holder frees it. Fails where the host forbids such namespaces. */
MUST_CHECK int small_disk_mount(struct child *holder, const char *point, struct error *err);
/* Joins the holder's namespaces. For a new child, before exec. */
MUST_CHECK int small_disk_enter(const struct child *holder);
/* Takes all of it but `left` bytes, as another program might. */
MUST_CHECK int small_disk_fill(const struct child *holder, const char *point, uint64_t left,
                               struct error *err);
