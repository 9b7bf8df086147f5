/*
 * The filter for libvirt's embedded driver and the QEMU that it starts. They create processes,
 * files and Unix sockets, so this is a deny-list. It refuses whatever namespaces do not isolate,
 * and the kernel interfaces that neither program needs and that most often have flaws.
 */
#include <errno.h>
#include <sched.h>
#include <sys/socket.h>

#include "vmm/jail/rules.h"

static const struct rule rules[] = {
    /* The caller's keyring is inherited, and a network namespace does not cover vsock. */
    REFUSE(add_key, ENOSYS),
    REFUSE(keyctl, ENOSYS),
    REFUSE(request_key, ENOSYS),
    REFUSE_IF(socket, EAFNOSUPPORT, ARG_IS_NOT(0, AF_UNIX)),
    REFUSE_IF(socketpair, EAFNOSUPPORT, ARG_IS_NOT(0, AF_UNIX)),

    /* A user namespace would give capabilities back. clone3 hides its flags in memory. */
    REFUSE_IF(clone, EPERM, ARG_BITS(0, CLONE_NEWUSER, CLONE_NEWUSER)),
    REFUSE(clone3, ENOSYS),
    REFUSE(unshare, EPERM),
    REFUSE(setns, EPERM),

    /* Other processes */
    REFUSE(ptrace, EPERM),
    REFUSE(process_vm_readv, EPERM),
    REFUSE(process_vm_writev, EPERM),
    REFUSE(pidfd_getfd, EPERM),
    REFUSE(kcmp, EPERM),

    REFUSE(bpf, ENOSYS),
    REFUSE(fanotify_init, ENOSYS),
    REFUSE(io_uring_setup, ENOSYS),
    REFUSE(io_uring_enter, ENOSYS),
    REFUSE(io_uring_register, ENOSYS),
    REFUSE(name_to_handle_at, ENOSYS),
    REFUSE(open_by_handle_at, ENOSYS),
    REFUSE(perf_event_open, ENOSYS),
    REFUSE(quotactl, ENOSYS),
    REFUSE(syslog, ENOSYS),
    REFUSE(userfaultfd, ENOSYS),
    REFUSE(vmsplice, ENOSYS),
};

const struct rule_set rule_set = {SCMP_ACT_ALLOW, rules, ARRAY_LEN(rules)};
