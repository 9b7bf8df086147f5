/* Whether this host's KVM can run Linux. Some open, make VMs, and then cannot. */
#pragma once

#include <stdbool.h>

#include "vmm/base/error.h"

#define BOOT_ID_SIZE 37
/* In the state folder: the id of the boot on which the probe last passed. */
#define KVM_VERDICT_FILE "kvm-works"

/* Opens /dev/kvm; the error says how to get access. */
MUST_CHECK int kvm_host_open(struct error *err);

/* Runs a guest of a few instructions. Unless `afresh`, a pass is remembered until the host
 * reboots. A failure never is, so that a remedy takes effect at once. */
MUST_CHECK int kvm_host_check(bool afresh, struct error *err);

/* Changes whenever the processor, its microcode at boot, or the host's kernel might have. */
MUST_CHECK int kvm_host_boot_id(char id[BOOT_ID_SIZE], struct error *err);
