/*
 * Saving and restoring the processors and the GIC. The guest's counter is one of the registers, so
 * its clocks go on from where they stopped. All vCPUs share it: the last to be saved has the latest
 * reading, and is the last to be restored.
 */
#include <string.h>

#include "vmm/monitor/aarch64/features.h"
#include "vmm/monitor/aarch64/gic.h"
#include "vmm/monitor/aarch64/registers.h"
#include "vmm/monitor/arch.h"
#include "vmm/monitor/saved.h"

struct shared_state {
    struct features features;
    uint64_t register_count;
    struct gic_state distributor;
};

/* It is saved only as far as the last register. */
struct vcpu_state {
    struct kvm_mp_state mp_state;
    uint32_t padding;
    struct gic_state gic;
    struct saved_register registers[REGISTERS_MAX];
};
_Static_assert((MONITOR_CPUS_MAX + 1) * sizeof(struct vcpu_state) <= ARCH_STATE_MAX,
               "the state fits");
_Static_assert(sizeof(struct shared_state) == 592 &&
                   offsetof(struct vcpu_state, registers) == 520 &&
                   sizeof(struct saved_register) == 24,
               "these are stored: see docs/snapshot-format.md");

static size_t vcpu_size(const struct shared_state *shared)
{
    return offsetof(struct vcpu_state, registers) +
           shared->register_count * sizeof(struct saved_register);
}

static uint64_t vcpu_offset(const struct shared_state *shared, unsigned index)
{
    return sizeof(*shared) + index * vcpu_size(shared);
}

/* Reading a register first carries out a reset that PSCI has asked for. */
static int save_vcpu(const struct vcpu *vcpu, struct vcpu_state *state, struct error *err)
{
    if (registers_save(vcpu, state->registers, err) < 0 ||
        kvm_call(vcpu->fd, KVM_GET_MP_STATE, &state->mp_state, err) < 0)
        return -1;
    return gic_save_vcpu(vcpu->index, &state->gic, err);
}

static int restore_vcpu(const struct vcpu *vcpu, struct vcpu_state *state, size_t register_count,
                        struct error *err)
{
    const uint32_t power = state->mp_state.mp_state;

    if (power != KVM_MP_STATE_RUNNABLE && power != KVM_MP_STATE_STOPPED)
        return fail_template(err);
    if (registers_restore(vcpu, state->registers, register_count, err) < 0 ||
        kvm_call(vcpu->fd, KVM_SET_MP_STATE, &state->mp_state, err) < 0)
        return -1;
    return gic_restore_vcpu(vcpu->index, &state->gic, err);
}

ssize_t arch_save(struct machine *machine, uint8_t buffer[ARCH_STATE_MAX], struct error *err)
{
    struct shared_state shared = {.register_count = registers_count()};
    struct vcpu_state state = {0};

    for (unsigned i = 0; i < machine->config->cpus; i++) {
        if (save_vcpu(&machine->vcpus[i], &state, err) < 0)
            return -1;
        memcpy(buffer + vcpu_offset(&shared, i), &state, vcpu_size(&shared));
    }
    if (features_read(&machine->vcpus[0], &shared.features, err) < 0 ||
        gic_save_distributor(&shared.distributor, err) < 0)
        return -1;
    memcpy(buffer, &shared, sizeof(shared));
    return (ssize_t)vcpu_offset(&shared, machine->config->cpus);
}

int arch_restore(struct machine *machine, uint64_t offset, struct error *err)
{
    const struct monitor_config *config = machine->config;
    struct shared_state shared;
    struct vcpu_state state;

    /* No template says what the processor is, so a trusted one needs this as a hostile one did. */
    if ((!config->hostile_template && arch_identify_vcpus(machine, err) < 0) ||
        saved_read_state(config, &shared, sizeof(shared), offset, err) < 0)
        return -1;
    if (shared.register_count > REGISTERS_MAX)
        return fail_template(err);
    /* A template is used only on the boot of the host that made it. */
    if ((config->has_snapshot && features_check(&machine->vcpus[0], &shared.features, err) < 0) ||
        gic_restore_distributor(&shared.distributor, err) < 0)
        return -1;
    for (unsigned i = 0; i < config->cpus; i++) {
        if (saved_read_state(config, &state, vcpu_size(&shared), offset + vcpu_offset(&shared, i),
                             err) < 0 ||
            restore_vcpu(&machine->vcpus[i], &state, shared.register_count, err) < 0)
            return -1;
    }
    return 0;
}
