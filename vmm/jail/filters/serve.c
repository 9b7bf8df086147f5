/* The server's filter, loaded before it reads a client's first byte. Landlock bounds its paths. */
#include <sys/stat.h>

#include "vmm/jail/filters/networked_rules.h"

/* Landlock checks no right for the access mode 3, and before Linux 6.2 none for O_TRUNC. */
#define ALLOW_OPEN(name, flags)                                                                    \
    ALLOW_IF(name, ARG_BITS(flags, O_ACCMODE | O_TRUNC, O_RDONLY)),                                \
        ALLOW_IF(name, ARG_BITS(flags, O_ACCMODE, O_WRONLY)),                                      \
        ALLOW_IF(name, ARG_BITS(flags, O_ACCMODE, O_RDWR))

static const struct rule rules[] = {
    NETWORKED_RULES,

    /* Clients, and the signals that reload and stop it */
    ALLOW(accept),
    ALLOW(accept4),
    ALLOW(rt_sigtimedwait),
    ALLOW(epoll_create1),
    ALLOW(epoll_ctl),
    ALLOW(epoll_wait),
    ALLOW(epoll_pwait),

    /* Timers, which interrupt its own threads' writes */
    ALLOW(timer_create),
    ALLOW(timer_settime),
    ALLOW(timer_delete),

    /* Its children, which it can name only by the pidfds that the spawner gives it */
    ALLOW_IF(pidfd_send_signal, ARG_IS(3, 0)),
    ALLOW(waitid),

    /* Files. Landlock does not cover a file's mode, owner or times, so no call may name those by
     * path. It makes no symbolic link, with which it could mislead the spawner. */
    ALLOW_OPEN(open, 1),
    ALLOW_OPEN(openat, 2),
    ALLOW(mkdir),
    ALLOW(mkdirat),
    ALLOW_IF(mknodat, ARG_BITS(2, S_IFMT, S_IFREG)),
    ALLOW(link),
    ALLOW(linkat),
    ALLOW(rename),
    ALLOW(renameat),
    ALLOW(unlink),
    ALLOW(unlinkat),
    ALLOW(rmdir),
    ALLOW_IF(fchmod, ARG_LACKS(1, S_ISUID | S_ISGID)),
    ALLOW(fchown),
    ALLOW_IF(utimensat, ARG_IS_EXACTLY(1, 0)),
    ALLOW(memfd_create),
    ALLOW(preadv),
    ALLOW(pwrite64),
    ALLOW(pwritev),
    ALLOW(pwritev2),
    ALLOW(sendfile),
    ALLOW(ftruncate),
    ALLOW(fallocate),
    ALLOW(fsync),
    ALLOW(fdatasync),
    ALLOW(statfs),
    ALLOW(fstatfs),
    ALLOW(flock),
    ALLOW_IF(fcntl, ARG_IS(1, F_OFD_GETLK)),
    ALLOW_IF(fcntl, ARG_IS(1, F_OFD_SETLK)),
    ALLOW_IF(fcntl, ARG_IS(1, F_OFD_SETLKW)),
};

const struct rule_set rule_set = {SCMP_ACT_ERRNO(ENOSYS), rules, ARRAY_LEN(rules)};
