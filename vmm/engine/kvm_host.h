/* Checks whether this host's KVM can run Linux. Some implementations create VMs but cannot. */
#pragma once

#include <stdbool.h>

#include "vmm/base/error.h"

#define BOOT_ID_SIZE 37
/* In the state folder: the id of the boot on which the probe last passed. */
#define KVM_VERDICT_FILE "kvm-works"

/* Opens /dev/kvm; the error says how to get access. */
MUST_CHECK int kvm_host_open(struct error *err);

/* Runs a guest of a few instructions. A pass is cached until the host reboots, and `afresh` ignores
 * the cache. A failure is never cached, so that a fix takes effect at once. */
MUST_CHECK int kvm_host_check(bool afresh, struct error *err);

/* Changes whenever the processor, its microcode at boot, or the host's kernel might have. */
MUST_CHECK int kvm_host_boot_id(char id[BOOT_ID_SIZE], struct error *err);
