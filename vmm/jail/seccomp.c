#include "vmm/jail/seccomp.h"

#include <linux/seccomp.h>
#include <sys/prctl.h>
#include <sys/syscall.h>
#include <unistd.h>

#define FILTER_LENGTH_MAX 512

static int refused(struct error *err)
{
    return fail_errno(err, "cannot load a seccomp filter, and mayfly never runs without one");
}

static int load(const struct seccomp_filter *filter, pid_t pid, uint64_t key, struct error *err)
{
    struct sock_filter code[FILTER_LENGTH_MAX];
    struct sock_fprog program = {.len = filter->length, .filter = code};

    if (filter->length > ARRAY_LEN(code))
        return fail(err, ERROR_INTERNAL, "a seccomp filter is too long");
    for (size_t i = 0; i < filter->length; i++) {
        code[i] = filter->code[i];
        if (code[i].k == SECCOMP_OWN_PID)
            code[i].k = (uint32_t)pid;
        else if (code[i].k == (uint32_t)SECCOMP_KEY)
            code[i].k = (uint32_t)key;
        else if (code[i].k == SECCOMP_KEY >> 32)
            code[i].k = (uint32_t)(key >> 32);
    }
    if (syscall(SYS_seccomp, SECCOMP_SET_MODE_FILTER, SECCOMP_FILTER_FLAG_TSYNC, &program) != 0)
        return refused(err);
    return 0;
}

int seccomp_enter_keyed(const struct seccomp_filter *filter, uint64_t key, struct error *err)
{
    if (prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0) != 0)
        return refused(err);
    return load(filter, getpid(), key, err);
}

int seccomp_narrow(const struct seccomp_filter *filter, pid_t own_pid, struct error *err)
{
    return load(filter, own_pid, 0, err);
}

int seccomp_enter(const struct seccomp_filter *filter, struct error *err)
{
    return seccomp_enter_keyed(filter, 0, err);
}
