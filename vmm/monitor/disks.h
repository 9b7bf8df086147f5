/* The guest's disks, on the descriptors that the monitor's mode gives them. */
#pragma once

#include "virtio/volumes.h"
#include "vmm/monitor/control.h"
#include "vmm/monitor/events.h"

MUST_CHECK int disks_init(const struct monitor_config *config, struct virtio_block *root,
                          struct virtio_block *scratch, struct error *err);

/* Attaches the volume that the supervisor has just sent, if it has. */
MUST_CHECK int disks_take_volume(struct events *events, struct virtio_volumes *volumes,
                                 struct error *err);
