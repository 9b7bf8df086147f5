/* A small file system that a check may fill: a tmpfs, in a mount namespace of its own. */
#pragma once

#include "vmm/verify/private_host.h"

#define SMALL_DISK_SIZE (16 * MIB)

MUST_CHECK int small_disk_mount(struct private_host *host, const char *mount_point,
                                struct error *err);
/* Fills the tmpfs until only `left` bytes are free, as another program might. */
MUST_CHECK int small_disk_fill(const struct private_host *host, const char *mount_point,
                               uint64_t left, struct error *err);
