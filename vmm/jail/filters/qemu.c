/*
 * QEMU, from its first instruction. Anything else fails with ENOSYS rather than killing, because
 * builds of QEMU and its libraries differ in the optional calls that they try.
 *
 * The filter must be safe with only Landlock beside it, which does not cover UDP, Unix sockets,
 * modes, truncation and signals. So nothing here makes a socket or a process, changes a file by
 * name, or signals anyone else.
 */
#include <errno.h>
#include <fcntl.h>
#include <sched.h>
#include <sys/prctl.h>

#include "vmm/jail/rules.h"

#define WRITING (O_ACCMODE | O_CREAT | O_TRUNC)
#define NAMESPACES                                                                                 \
    (CLONE_NEWUSER | CLONE_NEWNS | CLONE_NEWNET | CLONE_NEWPID | CLONE_NEWIPC | CLONE_NEWUTS |     \
     CLONE_NEWCGROUP)

static const struct rule rules[] = {
    /* Allow only the jail's own exec: an exec from a second thread would clear the parent-death
     * signal. execveat has five arguments, so the unused sixth holds the key. */
    ALLOW_IF(execveat, ARG_IS_EXACTLY(5, SECCOMP_KEY)),

    /* The dynamic loader and libc. Limits can be read, but not set. */
    ALLOW_IF(openat, ARG_LACKS(2, WRITING)),
    ALLOW(access),
    ALLOW(faccessat),
    ALLOW(fstat),
    ALLOW(newfstatat),
    ALLOW(fstatfs),
    ALLOW(getdents64),
    ALLOW(readlink),
    ALLOW(readlinkat),
    ALLOW(arch_prctl),
    ALLOW(set_tid_address),
    ALLOW(set_robust_list),
    ALLOW(rseq),
    ALLOW_IF(prlimit64, ARG_IS(0, 0), ARG_IS_EXACTLY(2, 0)),
    ALLOW(getrandom),
    ALLOW(uname),
    ALLOW(sysinfo),
    ALLOW(getpid),
    ALLOW(gettid),
    ALLOW(getuid),
    ALLOW(geteuid),

    /* Guest memory and translated code */
    ALLOW(brk),
    ALLOW(mmap),
    ALLOW(mprotect),
    ALLOW(mremap),
    ALLOW(munmap),
    ALLOW(madvise),
    ALLOW(memfd_create),
    ALLOW(ftruncate),

    /* Threads, but no processes. clone3 hides its flags in memory; libc falls back to clone. */
    ALLOW_IF(clone, ARG_BITS(0, CLONE_THREAD | NAMESPACES, CLONE_THREAD)),
    ALLOW(futex),
    ALLOW(membarrier),
    ALLOW(sched_yield),
    ALLOW_IF(sched_getaffinity, ARG_IS(0, 0)),
    ALLOW_IF(prctl, ARG_IS(0, PR_SET_NAME)),
    ALLOW_IF(prctl, ARG_IS(0, PR_SET_TIMERSLACK)),
    ALLOW(exit),
    ALLOW(exit_group),

    /* Signals, by which its threads wake each other and its coroutines get their stacks */
    ALLOW_IF(tgkill, ARG_IS(0, SECCOMP_OWN_PID)),
    ALLOW(rt_sigaction),
    ALLOW(rt_sigprocmask),
    ALLOW(rt_sigreturn),
    ALLOW(rt_sigtimedwait),
    ALLOW(sigaltstack),
    ALLOW(signalfd4),
    ALLOW(restart_syscall),

    /* Its event loop and clocks */
    ALLOW(poll),
    ALLOW(ppoll),
    ALLOW(epoll_create1),
    ALLOW(epoll_ctl),
    ALLOW(epoll_wait),
    ALLOW(epoll_pwait),
    ALLOW(eventfd2),
    ALLOW(clock_gettime),
    ALLOW(clock_getres),
    ALLOW(clock_nanosleep),
    ALLOW(gettimeofday),

    /* The descriptors that it was given: boot files, console and vhost-user sockets. F_SETOWN is
     * left out, since it would send SIGIO to another process. */
    ALLOW(read),
    ALLOW(write),
    ALLOW(readv),
    ALLOW(writev),
    ALLOW(pread64),
    ALLOW(pwrite64),
    ALLOW(preadv),
    ALLOW(pwritev),
    ALLOW(lseek),
    ALLOW(close),
    ALLOW(dup),
    ALLOW(recvmsg),
    ALLOW(sendmsg),
    ALLOW(shutdown),
    ALLOW(getsockname),
    ALLOW(getpeername),
    ALLOW(getsockopt),
    ALLOW_IF(fcntl, ARG_IS(1, F_GETFD)),
    ALLOW_IF(fcntl, ARG_IS(1, F_SETFD)),
    ALLOW_IF(fcntl, ARG_IS(1, F_GETFL)),
    ALLOW_IF(fcntl, ARG_IS(1, F_SETFL), ARG_LACKS(2, O_ASYNC)),
    ALLOW_IF(fcntl, ARG_IS(1, F_DUPFD_CLOEXEC)),
    ALLOW_IF(fcntl, ARG_IS(1, F_ADD_SEALS)),
};

const struct rule_set rule_set = {SCMP_ACT_ERRNO(ENOSYS), rules, ARRAY_LEN(rules)};
