/*
 * The guest's root disk. For a flat image it is the image's file. Otherwise the monitor joins a
 * table (vmm/protocol/layer_table.h) and the layers' files, by an index of extents. The index
 * leaves out the image's mask (vmm/base/layer_stack.h), so the guest reads zeros there.
 *
 * A saved guest has this disk's blocks cached, so its layout is part of the snapshot format.
 */
#pragma once

#include "vmm/base/layer_files.h"
#include "vmm/monitor/control.h"

/* Sets the root's members of `config`. `root` is -1 for an empty disk. With `layers`, it also makes
 * *index: a sealed file in memory that has the table and the index. The monitor gets that as
 * MONITOR_FD_ROOT, and the layers from MONITOR_FD_COUNT on. The caller closes it. */
MUST_CHECK int root_disk_describe(int root, const struct layer_files *layers,
                                  struct monitor_config *config, int *index, struct error *err);
