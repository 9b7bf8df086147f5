/*
 * Usage: forbid LAYER[,LAYER...] PROGRAM [ARG...]
 * Runs a program as on a host that forbids those layers of the jail: "namespaces" (as Docker
 * does), "mounts" (as Ubuntu does in user namespaces), "landlock" or "seccomp". With "exhausted"
 * the host has run out of namespaces. With "hiding", processes stay dumpable.
 */
#include <errno.h>
#include <linux/seccomp.h>
#include <sched.h>
#include <stdio.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "vmm/jail/seccomp.h"

static const struct refusal {
    const char *layer;
    uint32_t syscall;
    uint32_t mask; /* of the first argument; 0 for any call */
    uint32_t value;
    uint32_t error;
} refusals[] = {
    {"namespaces", SYS_clone, CLONE_NEWNS, CLONE_NEWNS, EPERM},
    {"exhausted", SYS_clone, CLONE_NEWNS, CLONE_NEWNS, ENOSPC},
    {"mounts", SYS_fsopen, 0, 0, EPERM},
    {"landlock", SYS_landlock_create_ruleset, 0, 0, ENOSYS},
    {"seccomp", SYS_seccomp, 0, 0, ENOSYS},
    {"hiding", SYS_prctl, UINT32_MAX, PR_SET_DUMPABLE, 0},
};

static int refuse(const struct refusal *refusal, struct error *err)
{
    const struct sock_filter code[] = {
        BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(struct seccomp_data, nr)),
        BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, refusal->syscall, 0, 4),
        BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(struct seccomp_data, args)),
        BPF_STMT(BPF_ALU | BPF_AND | BPF_K, refusal->mask),
        BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, refusal->value, 0, 1),
        BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ERRNO | refusal->error),
        BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ALLOW),
    };

    return seccomp_enter(&(struct seccomp_filter){code, ARRAY_LEN(code)}, err);
}

int main(int argc, char **argv)
{
    struct error err;

    if (argc < 3)
        return 2;
    for (size_t i = 0; i < ARRAY_LEN(refusals); i++) {
        if (strstr(argv[1], refusals[i].layer) && refuse(&refusals[i], &err) < 0) {
            fprintf(stderr, "forbid: %s\n", err.message);
            return 2;
        }
    }
    execv(argv[2], argv + 2);
    perror(argv[2]);
    return 2;
}
