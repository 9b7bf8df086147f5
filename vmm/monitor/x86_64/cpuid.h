/* What the guest is told of its processor: an allow-list, cut down to what the host has. */
#pragma once

#include <linux/kvm.h>

#include "vmm/base/error.h"

#define CPUID_ENTRIES_MAX 256
#define CPUID_GUEST_ENTRIES_MAX 64

/* A struct kvm_cpuid2 with room for its entries. */
struct cpuid_table {
    uint32_t count;
    uint32_t padding;
    struct kvm_cpuid_entry2 entries[CPUID_ENTRIES_MAX];
};

/* Makes the table of vCPU `index` of `cpus`, from KVM_GET_SUPPORTED_CPUID's. It has at most
 * CPUID_GUEST_ENTRIES_MAX entries. */
void cpuid_for_guest(const struct cpuid_table *host, unsigned index, unsigned cpus,
                     struct cpuid_table *guest);
/* What XCR0 may enable; 0 without XSAVE. */
uint32_t cpuid_xsave_components(const struct cpuid_table *table);
/* Fails with ERROR_INCOMPATIBLE_SNAPSHOT unless a guest that has seen `saved` can run with
 * `offered`. */
MUST_CHECK int cpuid_check_covers(const struct cpuid_table *offered,
                                  const struct cpuid_table *saved, struct error *err);
