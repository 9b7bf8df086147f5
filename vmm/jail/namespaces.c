#include "vmm/jail/namespaces.h"

#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <limits.h>
#include <sched.h>
#include <stdio.h>
#include <string.h>
#include <sys/mount.h>
#include <sys/prctl.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "vmm/base/fd.h"
#include "vmm/jail/privilege.h"

unsigned long namespaces_clone_flags(uid_t owner)
{
    unsigned long flags = CLONE_NEWNS | CLONE_NEWNET | CLONE_NEWPID | CLONE_NEWIPC | CLONE_NEWUTS;

    return owner == 0 ? flags : flags | CLONE_NEWUSER;
}

static int namespaces_refused(const char *action, struct error *err)
{
    /* How a kernel, a security module or a container says no. Anything else is a failure. */
    if (errno == EPERM || errno == EACCES || errno == EROFS || errno == ENOSYS || errno == EINVAL ||
        errno == EOPNOTSUPP)
        return fail(err, ERROR_LAYER_FORBIDDEN, "cannot %s: %s", action, strerror(errno));
    return fail_errno(err, "cannot %s", action);
}

int namespaces_clone_failed(uid_t owner, struct error *err)
{
    char limit[16] = "";

    if (errno != ENOSPC)
        return namespaces_refused("make namespaces", err);
    /* A limit of 0 is how an administrator turns user namespaces off. */
    fd_read_text(AT_FDCWD, "/proc/sys/user/max_user_namespaces", limit, sizeof(limit));
    if (owner != 0 && !strcmp(limit, "0\n"))
        return fail(err, ERROR_LAYER_FORBIDDEN,
                    "cannot make namespaces: user.max_user_namespaces is 0");
    return fail(err, ERROR_HOST_ERROR,
                "cannot make namespaces: the host has run out of them. Run fewer sandboxes at "
                "once, or raise the sysctls user.max_*_namespaces");
}

static int map_id(const char *path, unsigned outside)
{
    char line[48];

    snprintf(line, sizeof(line), "%u %u 1", NOBODY, outside);
    return fd_write_text(AT_FDCWD, path, line);
}

static int map_user(uid_t owner, gid_t group, struct error *err)
{
    /* A process that cannot be dumped does not own its files in /proc. */
    if (prctl(PR_SET_DUMPABLE, 1, 0, 0, 0) < 0 ||
        fd_write_text(AT_FDCWD, "/proc/self/setgroups", "deny") < 0 ||
        map_id("/proc/self/uid_map", owner) < 0 || map_id("/proc/self/gid_map", group) < 0)
        return namespaces_refused("map ids in a user namespace", err);
    return 0;
}

/* Stacks an empty tmpfs on the root and moves into it. Until the pivot, absolute paths still name
 * the host's files, and relative ones the jail's. */
static int enter_empty_root(struct error *err)
{
    SCOPED_FD int context = fsopen("tmpfs", FSOPEN_CLOEXEC);

    if (context < 0 || mount(NULL, "/", NULL, MS_REC | MS_PRIVATE, NULL) < 0 ||
        fsconfig(context, FSCONFIG_CMD_CREATE, NULL, NULL, 0) < 0)
        return namespaces_refused("mount in a namespace", err);
    SCOPED_FD int root = fsmount(context, FSMOUNT_CLOEXEC, 0);
    if (root < 0 || move_mount(root, "", AT_FDCWD, "/", MOVE_MOUNT_F_EMPTY_PATH) < 0 ||
        fchdir(root) < 0)
        return namespaces_refused("mount in a namespace", err);
    return 0;
}

static int bind_path(const char *source, const char *absolute_target, struct error *err)
{
    char target[PATH_MAX];
    struct stat info;

    if (stat(source, &info) < 0)
        return errno == ENOENT ? 0 : fail_errno(err, "cannot show %s in the jail", source);
    snprintf(target, sizeof(target), ".%s", absolute_target);
    for (char *slash = strchr(target, '/'); slash; slash = strchr(slash + 1, '/')) {
        *slash = '\0';
        mkdir(target, 0755);
        *slash = '/';
    }
    int made = S_ISDIR(info.st_mode) ? mkdir(target, 0755) : mknod(target, S_IFREG | 0444, 0);
    if ((made < 0 && errno != EEXIST) || mount(source, target, NULL, MS_BIND | MS_REC, NULL) < 0)
        return fail_errno(err, "cannot show %s in the jail", source);
    return 0;
}

/* The jail has no /proc, so the file itself is mounted where its magic link would be. */
static int bind_descriptor(const struct jail_spec *spec, size_t index, struct error *err)
{
    struct fd_path link = fd_path(spec->fds[index]);
    struct fd_path target = fd_path((int)index);
    char source[PATH_MAX] = "";

    if (readlink(link.text, source, sizeof(source) - 1) < 0)
        return fail_errno(err, "cannot read %s", link.text);
    return bind_path(source, target.text, err);
}

/* A jail that root starts runs under an id that may lack access to the host's device node, so it
 * gets its own node. If mknod() fails, the host's node is bind-mounted. */
static int add_device(const char *path, struct error *err)
{
    struct stat info;

    if (stat(path, &info) == 0 && S_ISCHR(info.st_mode) &&
        mknod(path + 1, S_IFCHR, info.st_rdev) == 0)
        return chmod(path + 1, 0666) < 0 ? fail_errno(err, "cannot show %s in the jail", path) : 0;
    return bind_path(path, path, err);
}

/* Makes the mount points and mounts /proc, before the root becomes read-only. */
static int prepare_workspace(struct error *err)
{
    if (mkdir("dev", 0755) < 0 || mkdir("proc", 0755) < 0 || mkdir("." JAIL_WORKSPACE, 0755) < 0)
        return fail_errno(err, "cannot make the jail's folders");
    if (mount("proc", "proc", "proc", MS_NOSUID | MS_NODEV | MS_NOEXEC, NULL) < 0)
        return namespaces_refused("mount /proc in a namespace", err);
    return 0;
}

static int add_workspace(const struct jail_spec *spec, struct error *err)
{
    char options[64];

    snprintf(options, sizeof(options), "mode=1777,nr_inodes=1024,size=%" PRIu64,
             spec->workspace_size);
    if (mount("tmpfs", "." JAIL_WORKSPACE, "tmpfs", MS_NOSUID | MS_NODEV | MS_NOEXEC, options) <
            0 ||
        mount("tmpfs", "dev", "tmpfs", MS_NOSUID | MS_NOEXEC, "mode=755") < 0)
        return namespaces_refused("mount in a namespace", err);
    for (const char *const *device = spec->devices; device && *device; device++) {
        if (add_device(*device, err) < 0)
            return -1;
    }
    struct mount_attr fixed = {.attr_set = MOUNT_ATTR_RDONLY};
    if (mount_setattr(AT_FDCWD, "dev", AT_RECURSIVE, &fixed, sizeof(fixed)) < 0)
        return namespaces_refused("mount in a namespace", err);
    return 0;
}

static int seal_root(const struct jail_spec *spec, struct error *err)
{
    struct mount_attr sealed = {
        .attr_set = MOUNT_ATTR_RDONLY | MOUNT_ATTR_NOSUID | MOUNT_ATTR_NODEV,
    };

    if (spec->workspace_size && prepare_workspace(err) < 0)
        return -1;
    if (mount_setattr(AT_FDCWD, ".", AT_RECURSIVE, &sealed, sizeof(sealed)) < 0)
        return namespaces_refused("change the root in a namespace", err);
    if (spec->workspace_size && add_workspace(spec, err) < 0)
        return -1;
    if (syscall(SYS_pivot_root, ".", ".") < 0)
        return namespaces_refused("change the root in a namespace", err);
    if (umount2(".", MNT_DETACH) < 0 || chdir("/") < 0)
        return fail_errno(err, "cannot detach the host's files from the jail");
    return 0;
}

int namespaces_set_up(const struct jail_spec *spec, uid_t owner, gid_t group, struct error *err)
{
    if ((owner != 0 && map_user(owner, group, err) < 0) || enter_empty_root(err) < 0)
        return -1;
    umask(022);
    for (const char *const *path = spec->readable; path && *path; path++) {
        if (bind_path(*path, *path, err) < 0)
            return -1;
    }
    for (size_t i = 0; i < spec->fd_count; i++) {
        if ((spec->reopened & (1U << i)) && bind_descriptor(spec, i, err) < 0)
            return -1;
    }
    if (sethostname("mayfly", strlen("mayfly")) < 0)
        return namespaces_refused("name the host in a namespace", err);
    return seal_root(spec, err);
}
