/*
 * What the guest's processor has. EL2, the PMU, SVE, pointer authentication and memory tagging are
 * there only if a monitor asks KVM for them, and this one does not. The rest is an allow-list, cut
 * down to what the host has, as far as the host's kernel lets a monitor choose.
 */
#pragma once

#include "vmm/monitor/machine.h"

/* For the whole VM, through one of its vCPUs, before any has run. */
MUST_CHECK int features_restrict(const struct vcpu *vcpu, struct error *err);

/* What a guest has learnt of its processor, and relies on. */
struct features {
    uint64_t model; /* MIDR_EL1, by which the kernel chose its workarounds */
    uint64_t counter_rate;
    uint64_t registers[7]; /* the ID registers of the allow-list */
};

MUST_CHECK int features_read(const struct vcpu *vcpu, struct features *features, struct error *err);
/* Fails with ERROR_INCOMPATIBLE_SNAPSHOT unless a guest that has seen `saved` can run here. */
MUST_CHECK int features_check(const struct vcpu *vcpu, const struct features *saved,
                              struct error *err);
