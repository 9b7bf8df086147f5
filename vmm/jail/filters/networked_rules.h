/*
 * What the server and the registry client both need. Neither can start a process or a program,
 * signal or trace another by its id, or reach a Unix socket by name. Which calls their libraries
 * make varies between hosts, so an unlisted call fails with ENOSYS, and does not kill them.
 */
#pragma once

#include <errno.h>
#include <fcntl.h>
#include <linux/netlink.h>
#include <sched.h>
#include <sys/ioctl.h>
#include <sys/prctl.h>
#include <sys/socket.h>

#include "vmm/jail/rules.h"

#define THREAD_FLAGS (CLONE_VM | CLONE_THREAD | CLONE_SIGHAND | CLONE_FILES)
/* The part of a socket's type that is not flags. */
#define SOCKET_KIND 0xf
/* This option and the next, SO_PEERPIDFD, would give a pidfd for a socket's peer. */
#define OPTION_PASS_PIDFD 76

/* clang-format off */
#define NETWORKED_RULES                                                                            \
    /* Memory, and libraries that are loaded on first use */                                       \
    ALLOW(brk), ALLOW(mmap), ALLOW(mprotect), ALLOW(mremap), ALLOW(munmap), ALLOW(madvise),        \
                                                                                                   \
    /* Threads. libc falls back from clone3(), whose flags a filter cannot inspect. */             \
    ALLOW_IF(clone, ARG_BITS(0, THREAD_FLAGS, THREAD_FLAGS)), ALLOW(set_robust_list), ALLOW(rseq), \
    ALLOW(futex), ALLOW(sched_yield), ALLOW(sched_getaffinity), ALLOW(exit), ALLOW(exit_group),    \
    ALLOW_IF(prctl, ARG_IS(0, PR_SET_NAME)),                                                       \
                                                                                                   \
    /* Its own signals */                                                                          \
    ALLOW(rt_sigaction), ALLOW(rt_sigprocmask), ALLOW(rt_sigreturn), ALLOW(restart_syscall),       \
    ALLOW_IF(tgkill, ARG_IS(0, SECCOMP_OWN_PID)),                                                  \
                                                                                                   \
    /* Descriptors. F_SETOWN, FIOSETOWN and TIOCSTI would reach other processes. */                \
    ALLOW(read), ALLOW(readv), ALLOW(pread64), ALLOW(write), ALLOW(writev), ALLOW(lseek),          \
    ALLOW(close), ALLOW(poll), ALLOW(ppoll), ALLOW(select), ALLOW(pselect6), ALLOW(pipe2),         \
    ALLOW(eventfd2), ALLOW_IF(fcntl, ARG_BELOW(1, F_SETOWN)),                                      \
    ALLOW_IF(fcntl, ARG_IS(1, F_DUPFD_CLOEXEC)), ALLOW_IF(ioctl, ARG_IS(1, FIONREAD)),             \
    ALLOW_IF(ioctl, ARG_IS(1, FIONBIO)),                                                           \
                                                                                                   \
    /* Looking at files */                                                                         \
    ALLOW(stat), ALLOW(lstat), ALLOW(fstat), ALLOW(newfstatat), ALLOW(statx), ALLOW(access),       \
    ALLOW(faccessat), ALLOW(faccessat2), ALLOW(readlink), ALLOW(readlinkat), ALLOW(getdents64),    \
    ALLOW(getcwd),                                                                                 \
                                                                                                   \
    /* The network. Netlink lists the host's own addresses. A Unix datagram socket is not          \
     * allowed even as a pair, since it could send to any named socket. */                         \
    ALLOW_IF(socket, ARG_IS(0, AF_INET)), ALLOW_IF(socket, ARG_IS(0, AF_INET6)),                   \
    ALLOW_IF(socket, ARG_IS(0, AF_NETLINK), ARG_IS(2, NETLINK_ROUTE)),                             \
    ALLOW_IF(socketpair, ARG_IS(0, AF_UNIX), ARG_BITS(1, SOCKET_KIND, SOCK_STREAM)),               \
    ALLOW_IF(socketpair, ARG_IS(0, AF_UNIX), ARG_BITS(1, SOCKET_KIND, SOCK_SEQPACKET)),            \
    ALLOW(bind), ALLOW(connect), ALLOW(shutdown), ALLOW(getsockname), ALLOW(getpeername),          \
    ALLOW_IF(getsockopt, ARG_BELOW(2, OPTION_PASS_PIDFD)),                                         \
    ALLOW_IF(setsockopt, ARG_BELOW(2, OPTION_PASS_PIDFD)),                                         \
    ALLOW(sendto), ALLOW(sendmsg), ALLOW(sendmmsg), ALLOW(recvfrom), ALLOW(recvmsg),               \
                                                                                                   \
    /* Time, entropy, and facts about itself and the host */                                       \
    ALLOW(clock_gettime), ALLOW(clock_getres), ALLOW(gettimeofday), ALLOW(time), ALLOW(nanosleep), \
    ALLOW(clock_nanosleep), ALLOW(getrandom), ALLOW(getpid), ALLOW(gettid), ALLOW(getuid),         \
    ALLOW(geteuid), ALLOW(getgid), ALLOW(getegid), ALLOW(getrusage), ALLOW(uname), ALLOW(sysinfo), \
    ALLOW_IF(prlimit64, ARG_IS(0, 0))
/* clang-format on */
