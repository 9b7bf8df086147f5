/*
 * The machine's state, in a template or a snapshot. Snapshots outlast this build, so its layout and
 * the machine that it describes are a stored format: see docs/snapshot-format.md.
 */
#pragma once

#include "vmm/monitor/machine.h"

/* Points *state at the machine's state, in a static buffer, and returns its size. The vCPUs must be
 * paused. The machine is not changed. */
MUST_CHECK ssize_t snapshot_capture(struct machine *machine, const uint8_t **state,
                                    struct error *err);
/* Captures the state, and writes it to its place in a template. */
MUST_CHECK int snapshot_save(struct machine *machine, int file, struct error *err);
/* For a hostile template, arch_identify_vcpus() comes first. */
MUST_CHECK int snapshot_restore(struct machine *machine, struct error *err);
