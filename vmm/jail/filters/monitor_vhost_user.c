/* The monitor while it serves the disks and vsock to QEMU. It has one thread. */
#include <sys/mman.h>

#include "vmm/jail/filters/monitor_rules.h"

static const struct rule rules[] = {
    DEVICE_RULES,
    /* The guest's memory, which is never executable */
    ALLOW_IF(mmap, ARG_IS(2, PROT_READ | PROT_WRITE), ARG_IS(3, MAP_SHARED | MAP_FIXED)),
    ALLOW(write),                                  /* answer QEMU, and interrupt the guest */
    ALLOW_IF(epoll_ctl, ARG_IS(1, EPOLL_CTL_DEL)), /* forget a queue that has stopped */
};

const struct rule_set rule_set = {SCMP_ACT_KILL_PROCESS, rules, ARRAY_LEN(rules)};
