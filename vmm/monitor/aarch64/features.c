#include "vmm/monitor/aarch64/features.h"

#include <sys/ioctl.h>

#include "vmm/monitor/aarch64/registers.h"
#include "vmm/monitor/saved.h"

/* KVM_ARM_GET_REG_WRITABLE_MASKS is from Linux 6.7, which is newer than the headers that we build
 * with. It gives a mask for each register with op0 = 3 and CRn = 0, by op1, CRm and op2. */
struct mask_range {
    uint64_t address;
    uint32_t range;
    uint32_t reserved[13];
};
#define GET_WRITABLE_MASKS _IOR(KVMIO, 0xb6, struct mask_range)
#define MASKS (3 * 8 * 8)

/* An ID register is sixteen fields of four bits. In those left out here, 0 means "absent". */
#define FIELDS(low, high) (UINT64_MAX >> (60 - 4 * (high)) & UINT64_MAX << 4 * (low))
#define FIELD(n) FIELDS(n, n)

static const struct allowed {
    unsigned crm, op2;
    uint64_t fields;
} allowed[] = {
    /* ID_AA64PFR0: EL0, EL1, floating point, SIMD, the GIC, DIT and which speculation is safe. Not
     * EL2, EL3, RAS, SVE, MPAM, activity monitors or realms. */
    {4, 0, FIELDS(0, 1) | FIELDS(4, 6) | FIELD(12) | FIELDS(14, 15)},
    /* ID_AA64PFR1: BTI, SSBS and more on speculation. Not MTE, SME, NMIs or guarded stacks. The
     * last is MTE's fraction, which is signed and means nothing alone. */
    {4, 1, FIELDS(0, 1) | FIELD(8) | FIELD(10)},
    {4, 2, 0},
    /* ID_AA64ISAR0: cryptography, CRC, atomics, arithmetic, TLB ranges and RNDR. Not transactions.
     */
    {6, 0, FIELDS(1, 5) | FIELDS(7, 15)},
    /* ID_AA64ISAR1: DPB, JSCVT, FCMA, LRCPC, FRINTTS, SB, BF16, DGH, I8MM and XS. Not pointer
     * authentication, SPECRES or 64-byte stores to devices. */
    {6, 1, FIELD(0) | FIELDS(3, 5) | FIELDS(8, 9) | FIELDS(11, 14)},
    /* ID_AA64ISAR2: RPRES, BC, CLRBHB and CSSC. Not timed waits, MOPS or 128-bit registers. */
    {6, 2, FIELD(1) | FIELD(5) | FIELD(7) | FIELD(13)},
    {6, 3, 0},
};

static int restrict_instructions(const struct vcpu *vcpu, struct error *err)
{
    uint64_t writable[MASKS] = {0};
    struct mask_range range = {.address = (uintptr_t)writable};

    /* Where this fails nothing is writable, and KVM hides only what it does not support. */
    ioctl(vcpu->machine->vm, GET_WRITABLE_MASKS, &range);
    for (const struct allowed *row = allowed; row < allowed + ARRAY_LEN(allowed); row++) {
        const uint64_t id = ARM64_SYS_REG(3, 0, 0, row->crm, row->op2);
        const uint64_t hidden = writable[row->crm * 8 + row->op2] & ~row->fields;
        uint64_t value = 0;

        if (hidden && register_get(vcpu, id, &value, err) < 0)
            return -1;
        if (value & hidden && register_set(vcpu, id, &(uint64_t){value & ~hidden}, err) < 0)
            return -1;
    }
    return 0;
}

/* Leaves PSCI and the calls that speculation defences need. The others are for entropy, stolen time
 * and the host's clock. Before Linux 5.19 there is no choice. */
static int restrict_hypercalls(const struct vcpu *vcpu, struct error *err)
{
    static const uint64_t services[] = {KVM_REG_ARM_STD_BMAP, KVM_REG_ARM_STD_HYP_BMAP,
                                        KVM_REG_ARM_VENDOR_HYP_BMAP};

    for (size_t i = 0; i < ARRAY_LEN(services); i++) {
        struct error absent;
        uint64_t offered;

        if (register_get(vcpu, services[i], &offered, &absent) == 0 &&
            register_set(vcpu, services[i], &(uint64_t){0}, err) < 0)
            return -1;
    }
    return 0;
}

int features_restrict(const struct vcpu *vcpu, struct error *err)
{
    return restrict_instructions(vcpu, err) < 0 ? -1 : restrict_hypercalls(vcpu, err);
}

int features_read(const struct vcpu *vcpu, struct features *features, struct error *err)
{
    _Static_assert(ARRAY_LEN(features->registers) == ARRAY_LEN(allowed), "one for each row");

    *features = (struct features){0};
#ifdef __aarch64__ /* the fuzz target is built for any machine */
    __asm__("mrs %0, cntfrq_el0" : "=r"(features->counter_rate));
#endif
    for (size_t i = 0; i < ARRAY_LEN(allowed); i++) {
        const uint64_t id = ARM64_SYS_REG(3, 0, 0, allowed[i].crm, allowed[i].op2);

        if (register_get(vcpu, id, &features->registers[i], err) < 0)
            return -1;
        features->registers[i] &= allowed[i].fields;
    }
    return register_get(vcpu, ARM64_SYS_REG(3, 0, 0, 0, 0), &features->model, err);
}

int features_check(const struct vcpu *vcpu, const struct features *saved, struct error *err)
{
    const uint64_t design = 0xff00fff0; /* of MIDR_EL1: the maker and the part, in any revision */
    struct features own;

    if (features_read(vcpu, &own, err) < 0)
        return -1;
    if ((own.model ^ saved->model) & design)
        return fail_processor(err, "it was another model");
    if (own.counter_rate != saved->counter_rate)
        return fail_processor(err, "its counter ran at %u Hz, and this one runs at %u Hz",
                              (unsigned)saved->counter_rate, (unsigned)own.counter_rate);
    for (size_t i = 0; i < ARRAY_LEN(allowed); i++) {
        for (unsigned field = 0; field < 16; field++) {
            if ((saved->registers[i] & FIELD(field)) > (own.registers[i] & FIELD(field)))
                return fail_processor(err, "it had features that this one lacks");
        }
    }
    return 0;
}
