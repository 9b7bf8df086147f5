/* The monitor while it runs a guest that will not be saved. */
#include "vmm/jail/filters/monitor_rules.h"

static const struct rule rules[] = {DEVICE_RULES, KVM_RULES};

const struct rule_set rule_set = {SCMP_ACT_KILL_PROCESS, rules, ARRAY_LEN(rules)};
