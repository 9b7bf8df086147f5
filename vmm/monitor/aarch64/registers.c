#include "vmm/monitor/aarch64/registers.h"

#include "vmm/monitor/saved.h"

#define CSSELR_EL1 ARM64_SYS_REG(3, 2, 0, 0, 0)

static uint64_t listed[REGISTERS_MAX];
static size_t count;

int register_get(const struct vcpu *vcpu, uint64_t id, void *value, struct error *err)
{
    const struct kvm_one_reg one = {id, (uintptr_t)value};

    return kvm_call(vcpu->fd, KVM_GET_ONE_REG, &one, err);
}

int register_set(const struct vcpu *vcpu, uint64_t id, const void *value, struct error *err)
{
    const struct kvm_one_reg one = {id, (uintptr_t)value};

    return kvm_call(vcpu->fd, KVM_SET_ONE_REG, &one, err);
}

/* The system registers with op0 = 3 and CRn = 0 identify the processor, all but one. */
static bool is_state(uint64_t id)
{
    const uint64_t group = KVM_REG_ARM64_SYSREG_OP0_MASK | KVM_REG_ARM64_SYSREG_CRN_MASK;

    switch (id & KVM_REG_ARM_COPROC_MASK) {
    case KVM_REG_ARM_CORE:
        return true;
    case KVM_REG_ARM64_SYSREG:
        return (id & group) != (CSSELR_EL1 & group) || id == CSSELR_EL1;
    default:
        return false;
    }
}

int registers_list(const struct vcpu *vcpu, struct error *err)
{
    /* A struct kvm_reg_list with room for its entries. */
    struct {
        uint64_t count;
        uint64_t ids[2 * REGISTERS_MAX];
    } all = {.count = ARRAY_LEN(all.ids)};

    if (kvm_call(vcpu->fd, KVM_GET_REG_LIST, &all, err) < 0)
        return -1;
    count = 0;
    for (const uint64_t *id = all.ids; id < all.ids + all.count; id++) {
        if (!is_state(*id))
            continue;
        if (count == REGISTERS_MAX || (*id & KVM_REG_SIZE_MASK) > KVM_REG_SIZE_U128)
            return fail(err, ERROR_HOST_ERROR,
                        "this host's vCPUs have more state than can be saved");
        listed[count++] = *id;
    }
    return 0;
}

size_t registers_count(void)
{
    return count;
}

int registers_save(const struct vcpu *vcpu, struct saved_register *saved, struct error *err)
{
    for (size_t i = 0; i < count; i++) {
        saved[i] = (struct saved_register){.id = listed[i]};
        if (register_get(vcpu, listed[i], saved[i].value, err) < 0)
            return -1;
    }
    return 0;
}

int registers_restore(const struct vcpu *vcpu, const struct saved_register *saved,
                      size_t saved_count, struct error *err)
{
    size_t restored = 0;

    for (size_t i = 0; i < saved_count; i++) {
        if (!is_state(saved[i].id))
            return fail_template(err);
    }
    for (size_t i = 0; i < count; i++) {
        size_t at = i < saved_count && saved[i].id == listed[i] ? i : 0;

        while (at < saved_count && saved[at].id != listed[i])
            at++;
        if (at < saved_count && register_set(vcpu, listed[i], saved[at].value, err) < 0)
            return -1;
        restored += at < saved_count;
    }
    return restored == saved_count ? 0
                                   : fail_processor(err, "it had registers that this one lacks");
}
