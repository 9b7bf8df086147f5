/* The guest's two disks, on the descriptors that the monitor's mode gives them. */
#pragma once

#include "virtio/block.h"
#include "vmm/monitor/control.h"

MUST_CHECK int disks_init(const struct monitor_config *config, struct virtio_block *root,
                          struct virtio_block *scratch, struct error *err);
