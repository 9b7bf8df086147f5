#include "vmm/jail/landlock.h"

#include <errno.h>
#include <fcntl.h>
#include <linux/landlock.h>
#include <string.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "vmm/base/fd.h"

#define SCOPE_SIGNALS UINT64_C(2)

/* struct landlock_ruleset_attr as of ABI 6, which is newer than the headers that we build with. */
struct handled {
    uint64_t files;
    uint64_t network;
    uint64_t scopes;
};

/* Every right that the kernel knows: a right that is not handled stays allowed. */
static struct handled handled_by(long abi)
{
    static const unsigned file_rights[] = {[1] = 13, [2] = 14, [3] = 15, [4] = 15, [5] = 16};

    return (struct handled){
        .files = (UINT64_C(1) << file_rights[MIN(abi, 5)]) - 1,
        .network = abi >= 4 ? 3 : 0, /* TCP bind and connect */
        .scopes = abi >= 6 ? 3 : 0,  /* abstract sockets and signals */
    };
}

static int allow_reading(int rules, int fd, struct error *err)
{
    struct landlock_path_beneath_attr rule = {
        .allowed_access = LANDLOCK_ACCESS_FS_READ_FILE | LANDLOCK_ACCESS_FS_EXECUTE,
        .parent_fd = fd,
    };
    struct stat info;

    if (fstat(fd, &info) == 0 && S_ISDIR(info.st_mode))
        rule.allowed_access |= LANDLOCK_ACCESS_FS_READ_DIR;
    if (syscall(SYS_landlock_add_rule, rules, LANDLOCK_RULE_PATH_BENEATH, &rule, 0) < 0)
        return fail_errno(err, "cannot add a Landlock rule");
    return 0;
}

int landlock_deny_all(bool may_signal, struct error *err)
{
    long abi = syscall(SYS_landlock_create_ruleset, NULL, 0, LANDLOCK_CREATE_RULESET_VERSION);

    if (abi < 1)
        return fail(err, ERROR_LAYER_FORBIDDEN, "the kernel does not offer it: %s",
                    strerror(errno));
    struct handled handled = handled_by(abi);
    if (may_signal)
        handled.scopes &= ~SCOPE_SIGNALS;
    const int rules = (int)syscall(SYS_landlock_create_ruleset, &handled, sizeof(handled), 0);
    return rules < 0 ? fail_errno(err, "cannot make a Landlock rule set") : rules;
}

int landlock_prepare(const struct jail_spec *spec, int program, struct error *err)
{
    SCOPED_FD int rules = landlock_deny_all(false, err);

    if (rules < 0)
        return -1;
    if (program >= 0 && allow_reading(rules, program, err) < 0)
        return -1;
    for (const char *const *path = spec->readable; path && *path; path++) {
        SCOPED_FD int fd = open(*path, O_PATH | O_CLOEXEC);
        if (fd >= 0 && allow_reading(rules, fd, err) < 0)
            return -1;
    }
    for (size_t i = 0; i < spec->fd_count; i++) {
        if ((spec->reopened & (1U << i)) && allow_reading(rules, spec->fds[i], err) < 0)
            return -1;
    }
    return fd_take(&rules);
}

int landlock_enter(int rules, struct error *err)
{
    if (syscall(SYS_landlock_restrict_self, rules, 0) < 0)
        return fail_errno(err, "cannot apply the Landlock rules");
    return 0;
}
