/* The supervisor's filter, loaded once its VM and helpers have started. It can then use only the
 * descriptors that it holds: it cannot open a file, start a process, or reach a socket by name. */
#include <errno.h>
#include <sys/mman.h>
#include <sys/socket.h>

#include "vmm/jail/rules.h"

/* The part of a socket's type that is not flags. */
#define SOCKET_KIND 0xf

static const struct rule rules[] = {
    /* Memory, never executable */
    ALLOW(brk),
    ALLOW_IF(mmap, ARG_LACKS(2, PROT_EXEC), ARG_BITS(3, MAP_ANONYMOUS, MAP_ANONYMOUS)),
    ALLOW(mremap),
    ALLOW(munmap),
    ALLOW_IF(madvise, ARG_IS(2, MADV_DONTNEED)),
    REFUSE_IF(madvise, EINVAL, ARG_IS(2, MADV_HUGEPAGE)),
    ALLOW(futex), /* libc's one-time initialisers */

    /* Connections. A datagram socket is not allowed, since it could send to any named socket. */
    ALLOW_IF(socketpair, ARG_IS(0, AF_UNIX), ARG_BITS(1, SOCKET_KIND, SOCK_STREAM)),
    ALLOW_IF(socketpair, ARG_IS(0, AF_UNIX), ARG_BITS(1, SOCKET_KIND, SOCK_SEQPACKET)),
    ALLOW(accept4),
    ALLOW_IF(getsockopt, ARG_IS(1, SOL_SOCKET), ARG_IS(2, SO_PEERCRED)),
    /* TCP Fast Open would make these two a connect(). */
    ALLOW_IF(sendto, ARG_LACKS(3, MSG_FASTOPEN)),
    ALLOW_IF(sendmsg, ARG_LACKS(2, MSG_FASTOPEN)),
    ALLOW(recvfrom),
    ALLOW(recvmsg),
    ALLOW(read),
    ALLOW(write),
    ALLOW(shutdown),
    ALLOW(close),
    ALLOW(poll),
    ALLOW(ppoll),
    ALLOW(epoll_create1),
    ALLOW(epoll_ctl),
    ALLOW(epoll_pwait),
    ALLOW_IF(setsockopt, ARG_IS(1, SOL_SOCKET),
             ARG_IS(2, SO_LINGER)), /* to reset a port's client */
    ALLOW_IF(setsockopt, ARG_IS(1, SOL_SOCKET), ARG_IS(2, SO_SNDBUF)),

    /* Its children, which it can name only by the pidfds that it holds */
    ALLOW(pidfd_send_signal),
    ALLOW(waitid),
    ALLOW(pread64), /* their status in /proc */
    ALLOW(clock_getres),
    ALLOW(clock_gettime),

    /* Its usage file, and the size of the scratch disk */
    ALLOW(pwrite64),
    ALLOW(fstat),

    ALLOW(getrandom),
    ALLOW(restart_syscall), /* after being stopped and continued */
    ALLOW(exit_group),

    /* Optional calls by libc: character sets, time zones, the size of memory */
    REFUSE(openat, EACCES),
    REFUSE(newfstatat, EACCES),
    REFUSE(sysinfo, ENOSYS),
};

const struct rule_set rule_set = {SCMP_ACT_KILL_PROCESS, rules, ARRAY_LEN(rules)};
