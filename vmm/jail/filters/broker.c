/* The broker's filter, loaded once it has started. The broker uses the sockets that it is handed.
 * It cannot create a socket, connect one elsewhere, or open a file. */
#include <errno.h>
#include <sched.h>
#include <sys/mman.h>
#include <sys/socket.h>

#include "vmm/jail/rules.h"

#define THREAD_FLAGS (CLONE_VM | CLONE_THREAD | CLONE_SIGHAND | CLONE_FILES)

static const struct rule rules[] = {
    /* Memory, never executable */
    ALLOW(brk),
    ALLOW_IF(mmap, ARG_LACKS(2, PROT_EXEC), ARG_BITS(3, MAP_ANONYMOUS, MAP_ANONYMOUS)),
    ALLOW_IF(mprotect, ARG_LACKS(2, PROT_EXEC)),
    ALLOW_IF(madvise, ARG_IS(2, MADV_DONTNEED)),
    ALLOW(mremap),
    ALLOW(munmap),

    /* A thread for each connection. A filter cannot inspect clone3()'s flags. */
    REFUSE(clone3, ENOSYS),
    ALLOW_IF(clone, ARG_BITS(0, THREAD_FLAGS, THREAD_FLAGS)),
    ALLOW(set_robust_list),
    ALLOW(rseq),
    ALLOW(rt_sigaction),
    ALLOW(rt_sigprocmask),
    ALLOW(futex),
    ALLOW(exit),

    /* Its sockets. TCP Fast Open would make sendmsg() a connect(). */
    ALLOW(read),
    ALLOW(write),
    ALLOW(recvmsg),
    ALLOW_IF(sendmsg, ARG_LACKS(2, MSG_FASTOPEN)),
    ALLOW(poll),
    ALLOW(ppoll),
    ALLOW(shutdown),
    ALLOW(close),

    /* OpenSSL: entropy, its check for a fork, and the dates of certificates */
    ALLOW(getrandom),
    ALLOW(getpid),
    ALLOW(clock_gettime),
    ALLOW(gettimeofday),
    ALLOW(time),

    ALLOW(restart_syscall), /* after being stopped and continued */
    ALLOW(exit_group),

    /* Optional calls by libc: time zones, the overcommit setting, the size of memory */
    REFUSE(openat, ENOENT),
    REFUSE(newfstatat, ENOENT),
    REFUSE(sysinfo, ENOSYS),
};

const struct rule_set rule_set = {SCMP_ACT_KILL_PROCESS, rules, ARRAY_LEN(rules)};
