#include "vmm/monitor/x86_64/msr.h"

/* EFER, the APIC base, and the FS and GS bases travel with the special registers.
 * Stored snapshots name these in this order, so never remove or move one. */
static const uint32_t saved[] = {
    MSR_TSC,         /* before the deadline, which counts from it */
    MSR_MISC_ENABLE, /* fast strings */
    0x174,           /* SYSENTER_CS */
    0x175,           /* SYSENTER_ESP */
    0x176,           /* SYSENTER_EIP */
    0x277,           /* PAT */
    0xc0000081,      /* STAR */
    0xc0000082,      /* LSTAR */
    0xc0000083,      /* CSTAR */
    0xc0000084,      /* SYSCALL_MASK */
    0xc0000102,      /* KERNEL_GS_BASE */
    0xc0000103,      /* TSC_AUX */
    0x4b564d01,      /* KVM_SYSTEM_TIME_NEW */
    0x4b564d04,      /* KVM_PV_EOI_EN */
    0x6e0,           /* TSC_DEADLINE */
};

_Static_assert(ARRAY_LEN(saved) <= MSRS_MAX, "the list fits");

int msr_save(const struct vcpu *vcpu, struct msr_list *list, struct error *err)
{
    *list = (struct msr_list){0};
    for (size_t i = 0; i < ARRAY_LEN(saved); i++) {
        struct msr_list one = {.count = 1, .entries[0].index = saved[i]};
        int count = kvm_call(vcpu->fd, KVM_GET_MSRS, &one, err);

        if (count < 0)
            return -1;
        if (count == 1) /* otherwise this processor lacks it */
            list->entries[list->count++] = one.entries[0];
    }
    return 0;
}

/* The host may set registers that a guest may not, so a template can name only ours, in order. */
static bool names_only_ours(const struct msr_list *list)
{
    uint32_t matched = 0;

    for (size_t i = 0; i < ARRAY_LEN(saved) && matched < list->count; i++)
        matched += list->entries[matched].index == saved[i];
    return matched == list->count;
}

int msr_set(const struct vcpu *vcpu, const struct msr_list *list, struct error *err)
{
    if (!names_only_ours(list))
        return fail_template(err);
    int count = kvm_call(vcpu->fd, KVM_SET_MSRS, list, err);
    if (count < 0)
        return -1;
    /* KVM stops at the first that it refuses, and reports success. */
    if ((uint32_t)count < list->count)
        return fail(err, ERROR_HOST_ERROR, "KVM refused MSR %#x", list->entries[count].index);
    return 0;
}
