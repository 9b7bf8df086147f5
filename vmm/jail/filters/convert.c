/* The image converter's filter, loaded before exec. The converter uses only the descriptors that it
 * is given, and cannot open a file. So this filter is enough even if the jail has no other
 * layer. */
#include <errno.h>
#include <sys/mman.h>
#include <sys/resource.h>

#include "vmm/image/protocol.h"
#include "vmm/jail/rules.h"

static const struct rule rules[] = {
    /* Starting: the jail's own exec, and static libc */
    ALLOW_IF(execveat, ARG_IS_EXACTLY(5, SECCOMP_KEY)),
    ALLOW(arch_prctl),
    ALLOW(set_tid_address),
    ALLOW(set_robust_list),
    ALLOW(rseq),
    ALLOW(getrandom),

    /* Reading its own limits, and lowering one. A core limit of 0 would let dumps reach a pipe. */
    ALLOW_IF(prlimit64, ARG_IS(0, 0), ARG_IS_EXACTLY(2, 0)),
    ALLOW_IF(prlimit64, ARG_IS(0, 0), ARG_IS(1, RLIMIT_CPU)),

    /* Memory, never executable */
    ALLOW(brk),
    ALLOW_IF(mmap, ARG_LACKS(2, PROT_EXEC), ARG_BITS(3, MAP_ANONYMOUS, MAP_ANONYMOUS)),
    ALLOW_IF(mprotect, ARG_LACKS(2, PROT_EXEC)),
    ALLOW(mremap),
    ALLOW(munmap),
    ALLOW(futex), /* libc's one-time initialisers */

    /* Its inputs, and the files that were made for it */
    ALLOW(read),
    ALLOW(pread64),
    ALLOW(preadv),
    ALLOW(lseek),
    ALLOW(close),
    ALLOW_IF(pwritev2, ARG_IS(0, CONVERTER_ANSWER)),
    ALLOW_IF(pwritev2, ARG_IS(0, CONVERTER_OUTPUT)),
    ALLOW_IF(pwritev2, ARG_IS(0, CONVERTER_SPOOL)),
    ALLOW_IF(pwritev2, ARG_IS(0, CONVERTER_COPY)),
    ALLOW(fstatfs), /* whether there is room */
    ALLOW_IF(ftruncate, ARG_IS(0, CONVERTER_COPY)),

    /* The supervisor. Unlike sendmsg, sendto cannot pass a descriptor. */
    ALLOW_IF(sendto, ARG_IS(0, CONVERTER_CONTROL), ARG_IS_EXACTLY(4, 0)),
    ALLOW_IF(recvmsg, ARG_IS(0, CONVERTER_CONTROL)),
    ALLOW(restart_syscall), /* after being stopped and continued */
    ALLOW(exit_group),

    /* Optional calls by libc: its own path, character sets, time zones, entropy */
    REFUSE(readlink, ENOENT),
    REFUSE(readlinkat, ENOENT),
    REFUSE(openat, ENOENT),
    REFUSE(newfstatat, ENOENT),
    REFUSE(sysinfo, ENOSYS),

    /* On arm64, OpenSSL would catch SIGILL while it tries instructions that all processors have. */
    REFUSE(rt_sigprocmask, ENOSYS),
    REFUSE(rt_sigaction, ENOSYS),
};

const struct rule_set rule_set = {SCMP_ACT_KILL_PROCESS, rules, ARRAY_LEN(rules)};
