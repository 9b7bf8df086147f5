/* Saving and restoring the processors, the platform and the clock. */
#include <string.h>

#include "vmm/monitor/arch.h"
#include "vmm/monitor/saved.h"
#include "vmm/monitor/x86_64/cpuid.h"
#include "vmm/monitor/x86_64/layout.h"
#include "vmm/monitor/x86_64/msr.h"
#include "vmm/monitor/x86_64/platform.h"

#define EFER_ALLOWED UINT64_C(0xd01)        /* SCE, LME, LMA and NXE */
#define CR4_VIRTUALISATION UINT64_C(0x6000) /* VMXE and SMXE */
#define APIC_BASE_BOOT_CPU 0x100
#define APIC_BASE_MODE 0xc00 /* enabled, and x2APIC */
/* A host measures its TSC's rate anew at each boot, to within about 1 part in 1,000. */
#define TSC_TOLERANCE(rate) ((rate) / 500)
#define TSC_SCALE_MAX 8

struct shared_state {
    struct platform platform;
    struct kvm_clock_data clock;
    uint64_t tsc_khz;
};

struct vcpu_state {
    struct {
        uint32_t count;
        uint32_t padding;
        struct kvm_cpuid_entry2 entries[CPUID_GUEST_ENTRIES_MAX];
    } cpuid;
    struct kvm_mp_state mp_state;
    struct kvm_regs regs;
    struct kvm_sregs sregs;
    uint32_t xsave[1024];
    struct kvm_xcrs xcrs;
    struct kvm_debugregs debug;
    struct kvm_lapic_state lapic;
    struct msr_list msrs;
    struct kvm_vcpu_events events;
};
_Static_assert(sizeof(struct shared_state) + MONITOR_CPUS_MAX * sizeof(struct vcpu_state) <=
                   ARCH_STATE_MAX,
               "the state fits");

static uint64_t vcpu_offset(uint64_t offset, unsigned index)
{
    return offset + sizeof(struct shared_state) + index * sizeof(struct vcpu_state);
}

/* Reading the run state can change the rest, so it is first; the rest can change the pending
 * events, so they are last. The MSRs come before the APIC: with APICv, a timer that fired between
 * the two would clear its deadline, and its interrupt would be in neither. */
static int save_vcpu(const struct vcpu *vcpu, struct vcpu_state *state, struct error *err)
{
    int fd = vcpu->fd;

    *state = (struct vcpu_state){.cpuid.count = CPUID_GUEST_ENTRIES_MAX};
    if (kvm_call(fd, KVM_GET_MP_STATE, &state->mp_state, err) < 0 ||
        kvm_call(fd, KVM_GET_CPUID2, &state->cpuid, err) < 0 ||
        kvm_call(fd, KVM_GET_REGS, &state->regs, err) < 0 ||
        kvm_call(fd, KVM_GET_SREGS, &state->sregs, err) < 0 ||
        kvm_call(fd, KVM_GET_XSAVE, &state->xsave, err) < 0 ||
        kvm_call(fd, KVM_GET_XCRS, &state->xcrs, err) < 0 ||
        kvm_call(fd, KVM_GET_DEBUGREGS, &state->debug, err) < 0 ||
        msr_save(vcpu, &state->msrs, err) < 0 ||
        kvm_call(fd, KVM_GET_LAPIC, &state->lapic, err) < 0)
        return -1;
    return kvm_call(fd, KVM_GET_VCPU_EVENTS, &state->events, err);
}

/* KVM trusts the host with state that it would refuse from a guest. With EFER.SVME, for one, the
 * guest would reach nested SVM whatever its CPUID says. */
static int restrict_state(const struct vcpu *vcpu, struct vcpu_state *state, struct error *err)
{
    struct kvm_vcpu_events *events = &state->events;
    struct kvm_sregs *sregs = &state->sregs;

    if (state->cpuid.count > CPUID_GUEST_ENTRIES_MAX || sregs->efer & ~EFER_ALLOWED ||
        sregs->cr4 & CR4_VIRTUALISATION || events->smi.smm || events->smi.pending ||
        events->smi.smm_inside_nmi || events->smi.latched_init)
        return fail_template(err);
    events->flags &= ~(uint32_t)KVM_VCPUEVENT_VALID_SMM;
    sregs->apic_base = LAPIC_ADDRESS | (sregs->apic_base & APIC_BASE_MODE) |
                       (vcpu->index == 0 ? APIC_BASE_BOOT_CPU : 0);
    return 0;
}

/* The guest's kernel and programs have seen the saved features, and may be using any of them. */
static int check_features(const struct vcpu *vcpu, const struct vcpu_state *state,
                          struct error *err)
{
    struct cpuid_table saved = {.count = state->cpuid.count};
    struct cpuid_table offered = {.count = CPUID_GUEST_ENTRIES_MAX};

    memcpy(saved.entries, state->cpuid.entries, sizeof(state->cpuid.entries));
    if (kvm_call(vcpu->fd, KVM_GET_CPUID2, &offered, err) < 0)
        return -1;
    return cpuid_check_covers(&offered, &saved, err);
}

/* The guest's kernel has measured the TSC once, and keeps its time and its timers by it. */
static int restore_tsc_rate(const struct vcpu *vcpu, uint64_t saved, struct error *err)
{
    const int rate = kvm_call(vcpu->fd, KVM_GET_TSC_KHZ, 0, err);
    const uint64_t own = (uint64_t)rate;

    if (rate < 0)
        return -1;
    if (platform_scales_tsc && saved > own / TSC_SCALE_MAX && saved < own * TSC_SCALE_MAX)
        return kvm_call(vcpu->fd, KVM_SET_TSC_KHZ, saved, err);
    if (MAX(saved, own) - MIN(saved, own) <= TSC_TOLERANCE(own))
        return 0;
    return fail_processor(err, "its TSC ran at %u kHz, and this one runs at %d kHz",
                          (unsigned)saved, rate);
}

/* Any other order can report success and lose a timer or an interrupt: the special registers set
 * the APIC's mode, the APIC must be in deadline mode before the deadline MSR is written, and the
 * registers clear pending exceptions. */
static int restore_vcpu(const struct vcpu *vcpu, const struct vcpu_state *state, struct error *err)
{
    int fd = vcpu->fd;

    if (!vcpu->machine->config->hostile_template &&
        kvm_call(fd, KVM_SET_CPUID2, &state->cpuid, err) < 0)
        return -1;
    if (kvm_call(fd, KVM_SET_MP_STATE, &state->mp_state, err) < 0 ||
        kvm_call(fd, KVM_SET_REGS, &state->regs, err) < 0 ||
        kvm_call(fd, KVM_SET_SREGS, &state->sregs, err) < 0 ||
        kvm_call(fd, KVM_SET_XSAVE, &state->xsave, err) < 0 ||
        /* A host without XSAVE saves none of these, and refuses the request. */
        (state->xcrs.nr_xcrs > 0 && kvm_call(fd, KVM_SET_XCRS, &state->xcrs, err) < 0) ||
        kvm_call(fd, KVM_SET_DEBUGREGS, &state->debug, err) < 0 ||
        kvm_call(fd, KVM_SET_LAPIC, &state->lapic, err) < 0 || msr_set(vcpu, &state->msrs, err) < 0)
        return -1;
    return kvm_call(fd, KVM_SET_VCPU_EVENTS, &state->events, err);
}

ssize_t arch_save(struct machine *machine, uint8_t buffer[ARCH_STATE_MAX], struct error *err)
{
    struct shared_state shared = {.platform = platform};
    struct vcpu_state state;

    for (unsigned i = 0; i < machine->config->cpus; i++) {
        if (save_vcpu(&machine->vcpus[i], &state, err) < 0)
            return -1;
        memcpy(buffer + vcpu_offset(0, i), &state, sizeof(state));
    }
    const int rate = kvm_call(machine->vcpus[0].fd, KVM_GET_TSC_KHZ, 0, err);
    if (rate < 0 || kvm_call(machine->vm, KVM_GET_CLOCK, &shared.clock, err) < 0)
        return -1;
    shared.tsc_khz = (uint64_t)rate;
    memcpy(buffer, &shared, sizeof(shared));
    return (ssize_t)vcpu_offset(0, machine->config->cpus);
}

int arch_restore(struct machine *machine, uint64_t offset, struct error *err)
{
    const struct monitor_config *config = machine->config;
    struct shared_state shared;
    struct vcpu_state state;

    if (saved_read_state(config, &shared, sizeof(shared), offset, err) < 0)
        return -1;
    for (unsigned i = 0; i < config->cpus; i++) {
        const struct vcpu *vcpu = &machine->vcpus[i];

        if (saved_read_state(config, &state, sizeof(state), vcpu_offset(offset, i), err) < 0 ||
            restrict_state(vcpu, &state, err) < 0)
            return -1;
        /* A template is used only on the boot of the host that made it. */
        if (config->has_snapshot && (check_features(vcpu, &state, err) < 0 ||
                                     restore_tsc_rate(vcpu, shared.tsc_khz, err) < 0))
            return -1;
        if (restore_vcpu(vcpu, &state, err) < 0)
            return -1;
    }
    platform = shared.platform;

    /* The guest's clocks go on from where they stopped. The agent is told the time of day. */
    const struct kvm_clock_data clock = {.clock = shared.clock.clock};
    return kvm_call(machine->vm, KVM_SET_CLOCK, &clock, err);
}
