/* The monitor while it reads a snapshot that hostile code may have written. Before the guest
 * runs, one of the other filters is laid over this one. */
#include <linux/seccomp.h>

#include "vmm/jail/filters/monitor_rules.h"
#include "vmm/monitor/pre_fault.h"

static const struct rule rules[] = {
    DEVICE_RULES,
    KVM_RULES,
    SAVING_RULES,
    SET_STATE_RULES,
    ALLOW_IF(ioctl, ARG_IS(1, PRE_FAULT_MEMORY)),

    ALLOW_IF(seccomp, ARG_IS(0, SECCOMP_SET_MODE_FILTER), ARG_IS(1, SECCOMP_FILTER_FLAG_TSYNC)),
};

const struct rule_set rule_set = {SCMP_ACT_KILL_PROCESS, rules, ARRAY_LEN(rules)};
