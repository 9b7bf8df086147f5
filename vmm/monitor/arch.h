/* What each architecture's folder provides. */
#pragma once

#include "vmm/monitor/machine.h"

/* Device N's registers are at this address plus N windows. */
extern const struct guest_address arch_device_base;

/* Returns the descriptor of a new VM. */
MUST_CHECK int arch_create_vm(struct error *err);

/* Gives `size` bytes at `ram` their guest addresses. */
void arch_place_memory(struct guest_memory *memory, uint8_t *ram, uint64_t size);

/* The first is called after memory is added and before any vCPU is; the second for each vCPU. */
MUST_CHECK int arch_prepare_vm(struct machine *machine, struct error *err);
MUST_CHECK int arch_prepare_vcpu(const struct vcpu *vcpu, struct error *err);

/* Says which processor each vCPU is, from what the host offers. A hostile template has no say. */
MUST_CHECK int arch_identify_vcpus(struct machine *machine, struct error *err);

/* Loads the kernel and initramfs, describes the machine, and points the vCPUs at the entry. */
MUST_CHECK int arch_boot(struct machine *machine, struct error *err);

/* These two may be called from any thread. The first returns false for an exit that is not its. */
bool arch_handle_exit(struct machine *machine, struct kvm_run *run);
void arch_interrupt(struct machine *machine, enum device_index device);

/* The state of the vCPUs, the interrupt controller and the clock. The first puts it in `buffer`,
 * and returns its size. The second reads it from `offset` in the saved state, and fails with
 * ERROR_INCOMPATIBLE_SNAPSHOT if it is of a processor that this one cannot stand in for. */
#define ARCH_STATE_MAX (SNAPSHOT_STATE_MAX - 24 * KIB)
MUST_CHECK ssize_t arch_save(struct machine *machine, uint8_t buffer[ARCH_STATE_MAX],
                             struct error *err);
MUST_CHECK int arch_restore(struct machine *machine, uint64_t offset, struct error *err);
