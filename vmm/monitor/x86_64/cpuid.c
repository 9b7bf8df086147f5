#include "vmm/monitor/x86_64/cpuid.h"

#include <stdbool.h>

#include "vmm/monitor/saved.h"

#define BIT(n) (1U << (n))
#define BITS(low, high) (BIT(high) - BIT(low) + BIT(high))
#define ALL 0xffffffffU
#define ANY_INDEX ALL

#define LEAF_FEATURES 1
#define LEAF_CACHES 4
#define LEAF_POWER 6
#define LEAF_TOPOLOGY 0xb
#define LEAF_XSAVE 0xd
#define LEAF_KVM 0x40000000
#define LEAF_EXTENDED 0x80000000
#define LEAF_SIZES 0x80000008

/* SSE3, PCLMUL, SSSE3, FMA, CX16, PCID, SSE4.1 to POPCNT, AES, XSAVE, AVX, F16C and RDRAND. Not
 * VMX or SMX, MONITOR, or anything for performance counters or power. */
#define FEATURES_ECX                                                                               \
    (BITS(0, 1) | BIT(9) | BITS(12, 13) | BIT(17) | BITS(19, 23) | BITS(25, 26) | BITS(28, 30))
/* KVM emulates these whatever the host has: x2APIC, the TSC deadline timer, and "hypervisor". */
#define EMULATED_ECX (BIT(21) | BIT(24) | BIT(31))
/* FPU to PAE, CX8, APIC, SEP, PGE, CMOV, PAT, PSE36, CLFLUSH, MMX to SSE2. No machine checks and
 * no MTRRs, whose state would have to be saved. */
#define FEATURES_EDX                                                                               \
    (BITS(0, 6) | BITS(8, 9) | BIT(11) | BIT(13) | BITS(15, 17) | BIT(19) | BITS(23, 26))
#define EDX_HAS_CPU_COUNT BIT(28)
#define POWER_ARAT BIT(2)

/* FSGSBASE, BMI, AVX2, SMEP, ERMS, INVPCID, RDSEED, ADX, SMAP, CLFLUSHOPT, CLWB, SHA and AVX-512.
 * Not SGX, TSX, MPX, protection keys, shadow stacks, five-level paging or AMX. */
#define LEAF7_EBX                                                                                  \
    (BIT(0) | BIT(3) | BIT(5) | BITS(7, 10) | BITS(16, 21) | BITS(23, 24) | BITS(28, 31))
#define LEAF7_ECX (BITS(1, 2) | BIT(6) | BITS(8, 12) | BIT(14) | BIT(22))
#define LEAF7_EDX BIT(4) /* fast short REP MOV */

/* x87, SSE, AVX and AVX-512, which together fit KVM_GET_XSAVE's 4 KiB. */
#define XSAVE_COMPONENTS (BITS(0, 2) | BITS(5, 7))
/* No port-I/O delay, kvmclock, paravirtual EOI, and a stable clock. */
#define KVM_FEATURES (BIT(1) | BIT(3) | BIT(6) | BIT(24))

/* A leaf that is not here is left out, and so is every bit outside the masks. Taking a bit out
 * makes the memory of every snapshot that was offered it incompatible. */
static const struct allowed {
    uint32_t leaf;
    uint32_t index;
    uint32_t eax, ebx, ecx, edx;
} allowed[] = {
    {0, ANY_INDEX, ALL, ALL, ALL, ALL},
    {LEAF_FEATURES, ANY_INDEX, ALL, 0xffff, FEATURES_ECX, FEATURES_EDX},
    {2, ANY_INDEX, ALL, ALL, ALL, ALL},
    {LEAF_CACHES, ANY_INDEX, BITS(0, 9), ALL, ALL, ALL},
    {LEAF_POWER, ANY_INDEX, 0, 0, 0, 0},
    {7, 0, 0, LEAF7_EBX, LEAF7_ECX, LEAF7_EDX},
    {LEAF_XSAVE, 0, XSAVE_COMPONENTS, ALL, ALL, 0},
    {LEAF_XSAVE, 1, BITS(0, 2), ALL, 0, 0}, /* XSAVEOPT, XSAVEC and XGETBV1 */
    {LEAF_XSAVE, 2, ALL, ALL, ALL, 0},
    {LEAF_XSAVE, 5, ALL, ALL, ALL, 0},
    {LEAF_XSAVE, 6, ALL, ALL, ALL, 0},
    {LEAF_XSAVE, 7, ALL, ALL, ALL, 0},
    {LEAF_KVM, ANY_INDEX, ALL, ALL, ALL, ALL},
    {LEAF_KVM + 1, ANY_INDEX, KVM_FEATURES, 0, 0, 0},
    {LEAF_EXTENDED, ANY_INDEX, ALL, ALL, ALL, ALL},
    /* LAHF, LZCNT, SSE4A, misaligned SSE and PREFETCHW, but not SVM; then SYSCALL, NX, 1 GiB
     * pages, RDTSCP and long mode, with AMD's copies of the basic features. */
    {LEAF_EXTENDED + 1, ANY_INDEX, ALL, 0, BIT(0) | BITS(5, 8),
     (FEATURES_EDX & ~BIT(25)) | BIT(20) | BIT(27) | BIT(29)},
    {LEAF_EXTENDED + 2, ANY_INDEX, ALL, ALL, ALL, ALL}, /* the name */
    {LEAF_EXTENDED + 3, ANY_INDEX, ALL, ALL, ALL, ALL},
    {LEAF_EXTENDED + 4, ANY_INDEX, ALL, ALL, ALL, ALL},
    {LEAF_EXTENDED + 5, ANY_INDEX, ALL, ALL, ALL, ALL}, /* caches */
    {LEAF_EXTENDED + 6, ANY_INDEX, ALL, ALL, ALL, ALL},
    {LEAF_EXTENDED + 7, ANY_INDEX, 0, 0, 0, BIT(8)}, /* an invariant TSC */
    {LEAF_SIZES, ANY_INDEX, 0xffff, 0, 0, 0},
};

static bool mask(struct kvm_cpuid_entry2 *entry)
{
    for (const struct allowed *row = allowed; row < allowed + ARRAY_LEN(allowed); row++) {
        if (row->leaf == entry->function &&
            (row->index == ANY_INDEX || row->index == entry->index)) {
            entry->eax &= row->eax;
            entry->ebx &= row->ebx;
            entry->ecx &= row->ecx;
            entry->edx &= row->edx;
            return true;
        }
    }
    return false;
}

/* The bits of an APIC id that tell `cpus` cores apart. */
static unsigned core_bits(unsigned cpus)
{
    unsigned bits = 0;

    while (BIT(bits) < cpus)
        bits++;
    return bits;
}

/* One package of `cpus` cores, each with one thread, that share only the third-level cache. */
static void describe(struct kvm_cpuid_entry2 *entry, unsigned index, unsigned cpus)
{
    unsigned ids = BIT(core_bits(cpus));

    switch (entry->function) {
    case 0:
        entry->eax = MIN(entry->eax, LEAF_XSAVE);
        break;
    case LEAF_FEATURES:
        entry->ebx |= index << 24 | ids << 16;
        entry->ecx |= EMULATED_ECX;
        entry->edx |= cpus > 1 ? EDX_HAS_CPU_COUNT : 0;
        break;
    case LEAF_CACHES:
        if (entry->eax & BITS(0, 4))
            entry->eax |= (ids - 1) << 26 | ((entry->eax >> 5 & 7) == 3 ? (ids - 1) << 14 : 0);
        break;
    case LEAF_POWER:
        entry->eax = POWER_ARAT;
        break;
    case LEAF_EXTENDED:
        entry->eax = MIN(entry->eax, LEAF_SIZES);
        break;
    case LEAF_SIZES:
        entry->ecx = core_bits(cpus) << 12 | (cpus - 1);
        break;
    default:
        break;
    }
}

static struct kvm_cpuid_entry2 topology(unsigned level, unsigned index, unsigned cpus)
{
    return (struct kvm_cpuid_entry2){
        .function = LEAF_TOPOLOGY,
        .index = level,
        .flags = KVM_CPUID_FLAG_SIGNIFCANT_INDEX,
        .eax = level == 0 ? 0 : core_bits(cpus),
        .ebx = level == 0 ? 1 : cpus,
        .ecx = (level + 1) << 8 | level,
        .edx = index,
    };
}

void cpuid_for_guest(const struct cpuid_table *host, unsigned index, unsigned cpus,
                     struct cpuid_table *guest)
{
    guest->count = guest->padding = 0;
    guest->entries[guest->count++] = topology(0, index, cpus);
    guest->entries[guest->count++] = topology(1, index, cpus);
    for (uint32_t i = 0; i < host->count && guest->count < CPUID_GUEST_ENTRIES_MAX; i++) {
        struct kvm_cpuid_entry2 entry = host->entries[i];

        if (mask(&entry)) {
            describe(&entry, index, cpus);
            guest->entries[guest->count++] = entry;
        }
    }
}

/* A leaf that the table lacks is zeros. */
static struct kvm_cpuid_entry2 find(const struct cpuid_table *table, uint32_t leaf, uint32_t index)
{
    for (uint32_t i = 0; i < table->count; i++) {
        if (table->entries[i].function == leaf && table->entries[i].index == index)
            return table->entries[i];
    }
    return (struct kvm_cpuid_entry2){0};
}

uint32_t cpuid_xsave_components(const struct cpuid_table *table)
{
    return find(table, LEAF_XSAVE, 0).eax;
}

/* The bits that stand for features. Those that follow the guest's own settings are not among them.
 */
static const struct allowed features[] = {
    {LEAF_FEATURES, 0, 0, 0, FEATURES_ECX, FEATURES_EDX & ~BIT(9)},
    {7, 0, 0, ALL, ALL, ALL},
    {LEAF_XSAVE, 0, ALL, 0, 0, 0},
    {LEAF_XSAVE, 1, ALL, 0, 0, 0},
    {LEAF_KVM + 1, 0, ALL, 0, 0, 0},
    {LEAF_EXTENDED + 1, 0, 0, 0, ALL, ~BIT(9)},
    {LEAF_EXTENDED + 7, 0, 0, 0, 0, ALL},
};

int cpuid_check_covers(const struct cpuid_table *offered, const struct cpuid_table *saved,
                       struct error *err)
{
    struct kvm_cpuid_entry2 has = find(offered, 0, 0);
    struct kvm_cpuid_entry2 had = find(saved, 0, 0);

    if (has.ebx != had.ebx || has.ecx != had.ecx || has.edx != had.edx)
        return fail_processor(err, "it was from another maker");
    for (const struct allowed *row = features; row < features + ARRAY_LEN(features); row++) {
        has = find(offered, row->leaf, row->index);
        had = find(saved, row->leaf, row->index);
        const uint32_t lost[] = {had.eax & ~has.eax & row->eax, had.ebx & ~has.ebx & row->ebx,
                                 had.ecx & ~has.ecx & row->ecx, had.edx & ~has.edx & row->edx};
        for (unsigned i = 0; i < ARRAY_LEN(lost); i++) {
            if (lost[i])
                return fail_processor(err,
                                      "it had features that this one lacks (CPUID %#x, E%cX %#x)",
                                      row->leaf, "ABCD"[i], lost[i]);
        }
    }
    for (uint32_t component = 2; component < 8; component++) {
        has = find(offered, LEAF_XSAVE, component);
        had = find(saved, LEAF_XSAVE, component);
        if (had.eax && (has.eax != had.eax || has.ebx != had.ebx))
            return fail_processor(err, "it laid out its saved registers differently");
    }
    return 0;
}
