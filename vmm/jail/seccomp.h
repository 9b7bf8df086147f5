/* Syscall filters. Each filters/NAME.c is compiled at build time into seccomp_NAME. */
#pragma once

#include <linux/filter.h>
#include <sys/types.h>

#include "vmm/base/error.h"

struct seccomp_filter {
    const struct sock_filter *code;
    unsigned short length;
};

/* In a rule, stands for the id of the process that loads the filter. */
#define SECCOMP_OWN_PID 0x6d617966

/* In a rule, stands for a random key. Only the process that loads the filter knows it, and its exec
 * wipes it. So the jailed program can never make a call that requires the key. */
#define SECCOMP_KEY UINT64_C(0x6b65793168657930)

/* Puts every thread of this process under the filter, for good. Allocates nothing. */
MUST_CHECK int seccomp_enter(const struct seccomp_filter *filter, struct error *err);
MUST_CHECK int seccomp_enter_keyed(const struct seccomp_filter *filter, uint64_t key,
                                   struct error *err);
/* Stacks a second filter on the first. Makes no system call other than seccomp(). */
MUST_CHECK int seccomp_narrow(const struct seccomp_filter *filter, pid_t own_pid,
                              struct error *err);
