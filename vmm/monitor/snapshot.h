/*
 * The machine's state, in a template after its scratch disk and memory. A template is only ever
 * read by the monitor build that wrote it, on the same boot of the same host, so the format has no
 * versions.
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
