/* A vCPU's registers, which KVM names by number, and gets and sets one at a time. */
#pragma once

#include "vmm/monitor/machine.h"

#define CORE_REGISTER(member)                                                                      \
    (KVM_REG_ARM64 | KVM_REG_SIZE_U64 | KVM_REG_ARM_CORE | KVM_REG_ARM_CORE_REG(member))

/* More than KVM has for a vCPU without SVE, a PMU or EL2. */
#define REGISTERS_MAX 512

struct saved_register {
    uint64_t id;
    uint64_t value[2];
};

MUST_CHECK int register_get(const struct vcpu *vcpu, uint64_t id, void *value, struct error *err);
MUST_CHECK int register_set(const struct vcpu *vcpu, uint64_t id, const void *value,
                            struct error *err);

/* Asks KVM which registers a vCPU has, and keeps those that a guest can change. The rest say what
 * the processor and its firmware are, so no snapshot holds them. */
MUST_CHECK int registers_list(const struct vcpu *vcpu, struct error *err);
size_t registers_count(void);

/* Saves registers_count() of them. */
MUST_CHECK int registers_save(const struct vcpu *vcpu, struct saved_register *saved,
                              struct error *err);
/* Each must be a listed one. A later host kernel may list more, which keep their first values. */
MUST_CHECK int registers_restore(const struct vcpu *vcpu, const struct saved_register *saved,
                                 size_t saved_count, struct error *err);
