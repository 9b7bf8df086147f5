/* Rules that the monitor's filters share. Any other call kills it. sendmsg() is left out, because
 * the monitor could use it to exhaust its user's limit on descriptors in flight. */
#pragma once

#include <linux/futex.h>
#include <linux/kvm.h>
#include <monitor_requests.h> /* ours, in the architecture's folder */
#include <signal.h>
#include <sys/epoll.h>
#include <unistd.h>

#include "vmm/jail/rules.h"

/* clang-format off */
#define DEVICE_RULES                                                                               \
    ALLOW(epoll_pwait),                             /* wait for the host */                        \
    ALLOW_IF(epoll_ctl, ARG_IS(1, EPOLL_CTL_ADD)),  /* watch a new connection */                   \
    ALLOW(recvmsg),                                 /* connections, and bytes for the guest */     \
    ALLOW_IF(pwritev2, ARG_IS(5, 0)),               /* what the guest writes, and the report */    \
    ALLOW(preadv),                                  /* the guest reads a disk */                   \
    ALLOW(fstatfs),                                 /* is there room for its writes? */            \
    ALLOW(sync_file_range),                         /* has the host lost any of them? */           \
    ALLOW(fdatasync),                               /* the guest flushes a volume */               \
    ALLOW(shutdown),                                /* pass on a half-close */                     \
    ALLOW(close),                                   /* end a connection */                         \
    ALLOW(exit_group)

#define FUTEX_IS(operation) ARG_BITS(1, ~(uint32_t)FUTEX_CLOCK_REALTIME, operation)

#define KVM_RULES                                                                                  \
    ALLOW_IF(ioctl, ARG_IS(1, KVM_RUN)),                                                           \
    INTERRUPT_RULES,                                /* interrupt the guest */                      \
    ALLOW_IF(futex, FUTEX_IS(FUTEX_WAIT_PRIVATE)),  /* device locks and the vCPUs' gate */         \
    ALLOW_IF(futex, FUTEX_IS(FUTEX_WAIT_BITSET_PRIVATE)),                                          \
    ALLOW_IF(futex, FUTEX_IS(FUTEX_WAKE_PRIVATE))

#define SAVING_RULES                                                                               \
    ALLOW_IF(tgkill, ARG_IS(0, SECCOMP_OWN_PID), ARG_IS(2, SIGUSR1)), /* pause a vCPU */           \
    ALLOW(rt_sigreturn),                            /* the same */                                 \
    GET_STATE_RULES
/* clang-format on */
