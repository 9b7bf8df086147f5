#include "vmm/jail/privilege.h"

#include <errno.h>
#include <linux/capability.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "vmm/base/clock.h"
#include "vmm/base/room.h"

/* The start of a range that neither Debian nor systemd hands out; a pid is below 2^22. */
#define JAIL_ID_BASE 0x7e000000U
#define THREADS_MAX 256
/* A monitor has one for each vsock connection. */
#define DESCRIPTORS_MAX 4096
#define PRLIMIT_TIMEOUT (60 * SECOND)

static bool lower_limits(__rlimit_resource_t resource, rlim_t soft, rlim_t hard)
{
    struct rlimit limit;

    if (getrlimit(resource, &limit) < 0)
        return false;
    limit.rlim_max = MIN(limit.rlim_max, MAX(soft, hard));
    limit.rlim_cur = MIN(limit.rlim_max, soft);
    return setrlimit(resource, &limit) == 0;
}

static bool lower_limit(__rlimit_resource_t resource, rlim_t ceiling)
{
    return lower_limits(resource, ceiling, ceiling);
}

/* Raw calls: libc's would signal threads that this copy of the process does not have. */
static bool set_ids(unsigned id)
{
    return syscall(SYS_setresgid, id, id, id) == 0 && syscall(SYS_setresuid, id, id, id) == 0;
}

static int drop_root(pid_t host_pid, struct error *err)
{
    /* A container may map only the first 65,536 ids. */
    if (syscall(SYS_setgroups, 0, NULL) < 0 ||
        !(set_ids(JAIL_ID_BASE + (unsigned)host_pid) || (errno == EINVAL && set_ids(NOBODY))))
        return fail_errno(err, "cannot give up root (run mayfly as an ordinary user instead)");
    return 0;
}

int privilege_keep_only(uint32_t mask, struct error *err)
{
    struct __user_cap_header_struct header = {.version = _LINUX_CAPABILITY_VERSION_3};
    struct __user_cap_data_struct held[_LINUX_CAPABILITY_U32S_3] = {0};
    struct __user_cap_data_struct kept[_LINUX_CAPABILITY_U32S_3] = {0};

    if (mask && syscall(SYS_capget, &header, held) == 0)
        kept[0].effective = kept[0].permitted = held[0].effective & mask;
    if (syscall(SYS_capset, &header, kept) < 0 || prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0) < 0)
        return fail_errno(err, "cannot give up privileges");
    return 0;
}

int privilege_drop(uid_t owner, pid_t host_pid, bool namespaces, struct error *err)
{
    /* The loop ends after the last capability, or at once without CAP_SETPCAP. In that case
     * no_new_privs still prevents gaining anything in the bounding set. */
    for (unsigned long capability = 0; prctl(PR_CAPBSET_DROP, capability, 0, 0, 0) == 0;)
        capability++;
    if (owner == 0 && drop_root(host_pid, err) < 0)
        return -1;
    if ((owner == 0 ? geteuid() != NOBODY : namespaces) && !lower_limit(RLIMIT_NPROC, THREADS_MAX))
        return fail_errno(err, "cannot limit the jail's threads");
    return privilege_keep_only(0, err);
}

int privilege_limit_resources(const struct jail_spec *spec, struct error *err)
{
    /* A core limit of 1 also stops dumps to a pipe, which a limit of 0 does not. */
    setrlimit(RLIMIT_CORE, &(struct rlimit){1, 1});
    if (!lower_limit(RLIMIT_CORE, 1) || !lower_limit(RLIMIT_NOFILE, DESCRIPTORS_MAX) ||
        (spec->memory_max && !lower_limit(RLIMIT_AS, spec->memory_max)) ||
        (spec->file_size_max &&
         !lower_limits(RLIMIT_FSIZE, spec->file_size_max, spec->file_size_ceiling)))
        return fail_errno(err, "cannot set the jail's resource limits");
    return 0;
}

/* Returns 0 or an errno. */
static int raise_file_size(pid_t pid, uint64_t size)
{
    struct rlimit limit;
    struct error ignored;

    if ((geteuid() == 0 && drop_root(pid, &ignored) < 0) ||
        prlimit(pid, RLIMIT_FSIZE, NULL, &limit) < 0)
        return errno;
    if (size > limit.rlim_max)
        return EFBIG;
    limit.rlim_cur = MAX(limit.rlim_cur, size);
    return prlimit(pid, RLIMIT_FSIZE, &limit, NULL) < 0 ? errno : 0;
}

/* Root in a container may lack CAP_SYS_RESOURCE, so a process with the jail's own ids does it. */
int jail_allow_file_size(const struct child *child, uint64_t size, struct error *err)
{
    SCOPED_CHILD struct child helper = CHILD_NONE;
    const pid_t pid = child_fork(&helper);

    if (pid == 0)
        _exit(raise_file_size(child->pid, size));
    const int status = pid < 0 ? -1 : child_wait(&helper, clock_now() + PRLIMIT_TIMEOUT);
    if (status > 0)
        errno = status;
    return status == 0 ? 0 : fail_state_write(err, "cannot let the monitor write a larger file");
}
