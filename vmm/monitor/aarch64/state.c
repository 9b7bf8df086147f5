/*
 * Saving and restoring the processors and the GIC. The guest's counter is one of the registers, so
 * its clocks go on from where they stopped. All vCPUs share it: the last to be saved has the latest
 * reading, and is the last to be restored.
 */
#include <string.h>

#include "vmm/base/fd.h"
#include "vmm/monitor/aarch64/gic.h"
#include "vmm/monitor/aarch64/registers.h"
#include "vmm/monitor/arch.h"

/* In the template it ends with the last register that this host has. */
struct vcpu_state {
    struct kvm_mp_state mp_state;
    uint32_t padding;
    struct gic_state gic;
    struct saved_register registers[REGISTERS_MAX];
};
_Static_assert((MONITOR_CPUS_MAX + 1) * sizeof(struct vcpu_state) <= ARCH_STATE_MAX,
               "the state fits");

static size_t vcpu_size(void)
{
    return offsetof(struct vcpu_state, registers) +
           registers_count() * sizeof(struct saved_register);
}

static uint64_t vcpu_offset(uint64_t offset, unsigned index)
{
    return offset + sizeof(struct gic_state) + index * vcpu_size();
}

/* Reading a register first carries out a reset that PSCI has asked for. */
static int save_vcpu(const struct vcpu *vcpu, struct vcpu_state *state, struct error *err)
{
    if (registers_save(vcpu, state->registers, err) < 0 ||
        kvm_call(vcpu->fd, KVM_GET_MP_STATE, &state->mp_state, err) < 0)
        return -1;
    return gic_save_vcpu(vcpu->index, &state->gic, err);
}

static int restore_vcpu(const struct vcpu *vcpu, struct vcpu_state *state, struct error *err)
{
    const uint32_t power = state->mp_state.mp_state;

    if (power != KVM_MP_STATE_RUNNABLE && power != KVM_MP_STATE_STOPPED)
        return fail_template(err);
    if (registers_restore(vcpu, state->registers, err) < 0 ||
        kvm_call(vcpu->fd, KVM_SET_MP_STATE, &state->mp_state, err) < 0)
        return -1;
    return gic_restore_vcpu(vcpu->index, &state->gic, err);
}

ssize_t arch_save(struct machine *machine, uint8_t buffer[ARCH_STATE_MAX], struct error *err)
{
    struct gic_state distributor;
    struct vcpu_state state = {0};

    for (unsigned i = 0; i < machine->config->cpus; i++) {
        if (save_vcpu(&machine->vcpus[i], &state, err) < 0)
            return -1;
        memcpy(buffer + vcpu_offset(0, i), &state, vcpu_size());
    }
    if (gic_save_distributor(&distributor, err) < 0)
        return -1;
    memcpy(buffer, &distributor, sizeof(distributor));
    return (ssize_t)vcpu_offset(0, machine->config->cpus);
}

int arch_restore(struct machine *machine, uint64_t offset, struct error *err)
{
    struct gic_state distributor;
    struct vcpu_state state;

    /* No template says what the processor is, so a trusted one needs this as a hostile one did. */
    if (!machine->config->hostile_template && arch_identify_vcpus(machine, err) < 0)
        return -1;
    if (fd_read_at(MONITOR_FD_TEMPLATE, &distributor, sizeof(distributor), offset) < 0)
        return fail_errno(err, "cannot read the template");
    if (gic_restore_distributor(&distributor, err) < 0)
        return -1;
    for (unsigned i = 0; i < machine->config->cpus; i++) {
        if (fd_read_at(MONITOR_FD_TEMPLATE, &state, vcpu_size(), vcpu_offset(offset, i)) < 0)
            return fail_errno(err, "cannot read the template");
        if (restore_vcpu(&machine->vcpus[i], &state, err) < 0)
            return -1;
    }
    return 0;
}
