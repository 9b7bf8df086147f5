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
#define NETWORK_CONNECT UINT64_C(2)
#define FS(right) LANDLOCK_ACCESS_FS_##right
#define FS_TRUNCATE (UINT64_C(1) << 14)
#define FS_CHANGE (FS(READ_FILE) | FS(WRITE_FILE) | FS_TRUNCATE)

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

static long abi_version(void)
{
    return syscall(SYS_landlock_create_ruleset, NULL, 0, LANDLOCK_CREATE_RULESET_VERSION);
}

int landlock_allow(int rules, int fd, enum file_access access, struct error *err)
{
    static const struct {
        uint64_t file;
        uint64_t folder;
    } rights[] = {
        [ACCESS_RUN] = {FS(READ_FILE) | FS(EXECUTE), FS(READ_FILE) | FS(EXECUTE) | FS(READ_DIR)},
        [ACCESS_READ] = {FS(READ_FILE), FS(READ_FILE) | FS(READ_DIR)},
        [ACCESS_READ_FILES] = {FS(READ_FILE), FS(READ_FILE)},
        [ACCESS_LIST] = {0, FS(READ_DIR)},
        [ACCESS_WRITE_FILE] = {FS_CHANGE, 0},
        [ACCESS_WRITE_FOLDER] = {0, FS_CHANGE | FS(READ_DIR) | FS(MAKE_REG) | FS(MAKE_DIR) |
                                        FS(REMOVE_FILE) | FS(REMOVE_DIR) | FS(REFER)},
    };
    const long abi = abi_version();
    struct stat info;
    const bool is_folder = fstat(fd, &info) == 0 && S_ISDIR(info.st_mode);
    const struct landlock_path_beneath_attr rule = {
        .allowed_access = (is_folder ? rights[access].folder : rights[access].file) &
                          handled_by(MAX(abi, 1)).files,
        .parent_fd = fd,
    };

    /* EBADFD is for a pipe or a memfd, which Landlock does not restrict. */
    if (rule.allowed_access &&
        syscall(SYS_landlock_add_rule, rules, LANDLOCK_RULE_PATH_BENEATH, &rule, 0) < 0 &&
        errno != EBADFD)
        return fail_errno(err, "cannot add a Landlock rule");
    return 0;
}

int landlock_deny_all(unsigned exceptions, struct error *err)
{
    const long abi = abi_version();

    if (abi < 1)
        return fail(err, ERROR_LAYER_FORBIDDEN, "the kernel does not offer it: %s",
                    strerror(errno));
    struct handled handled = handled_by(abi);
    if (exceptions & LANDLOCK_MAY_SIGNAL)
        handled.scopes &= ~SCOPE_SIGNALS;
    if (exceptions & LANDLOCK_MAY_CONNECT)
        handled.network &= ~NETWORK_CONNECT;
    const int rules = (int)syscall(SYS_landlock_create_ruleset, &handled, sizeof(handled), 0);
    return rules < 0 ? fail_errno(err, "cannot make a Landlock rule set") : rules;
}

int landlock_prepare(const struct jail_spec *spec, int program, struct error *err)
{
    SCOPED_FD int rules = landlock_deny_all(0, err);

    if (rules < 0)
        return -1;
    if (program >= 0 && landlock_allow(rules, program, ACCESS_RUN, err) < 0)
        return -1;
    for (const char *const *path = spec->readable; path && *path; path++) {
        SCOPED_FD int fd = open(*path, O_PATH | O_CLOEXEC);
        if (fd >= 0 && landlock_allow(rules, fd, ACCESS_RUN, err) < 0)
            return -1;
    }
    for (size_t i = 0; i < spec->fd_count; i++) {
        if ((spec->reopened & (1U << i)) &&
            landlock_allow(rules, spec->fds[i], ACCESS_RUN, err) < 0)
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
