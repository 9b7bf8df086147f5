/* The virtio devices at their addresses. Each is served under its own lock, by whichever thread
 * has news for it: an ioeventfd would add milliseconds to every VM's life. */
#pragma once

#include "vmm/monitor/events.h"
#include "vmm/monitor/machine.h"

MUST_CHECK int bus_add_devices(struct machine *machine, struct error *err);

/* Serves a KVM_EXIT_MMIO. Returns 0 if no device has that address, and 1 if one does. */
MUST_CHECK int bus_access(struct machine *machine, struct kvm_run *run, struct error *err);

/* Passes events from the host to vsock, and lets it work. Also attaches a new volume. */
MUST_CHECK int bus_feed_vsock(struct machine *machine, struct events *events, struct error *err);

/* The guest has said that it is ready, and has nothing in flight. */
bool bus_guest_is_idle(struct machine *machine);
