#include "vmm/server/cgroup_root.h"

#include <fcntl.h>
#include <linux/magic.h>
#include <stdio.h>
#include <string.h>
#include <sys/vfs.h>
#include <sys/xattr.h>
#include <unistd.h>

#include "vmm/base/fd.h"
#include "vmm/base/memory.h"

#define MOUNT_POINT "/sys/fs/cgroup"
#define fail_unusable(err, ...) fail(err, ERROR_HOST_ERROR, __VA_ARGS__)

bool cgroup_root_is_required(const char *setting)
{
    return setting && strcmp(setting, "auto") != 0 && strcmp(setting, "none") != 0;
}

bool cgroup_root_has_controller(int root, const char *name)
{
    char list[256] = "";
    char *rest = list;

    fd_read_text(root, "cgroup.controllers", list, sizeof(list));
    for (const char *each; (each = strsep(&rest, " \n"));) {
        if (!strcmp(each, name))
            return true;
    }
    return false;
}

static bool is_cgroup(const char *path)
{
    struct statfs info;

    return statfs(path, &info) == 0 && info.f_type == CGROUP2_SUPER_MAGIC;
}

static int find_own(char path[PATH_MAX], struct error *err)
{
    char groups[PATH_MAX] = "";

    fd_read_text(AT_FDCWD, "/proc/self/cgroup", groups, sizeof(groups));
    const char *line = strstr(groups, "0::/");
    if (!line || !is_cgroup(MOUNT_POINT))
        return fail_unusable(err, "cgroup v2 is not mounted at " MOUNT_POINT);
    line += strlen("0::");
    snprintf(path, PATH_MAX, MOUNT_POINT "%.*s", (int)strcspn(line, "\n"), line);
    return 0;
}

/* Being able to write to a cgroup proves nothing: root can write to all, and a user to those that
 * the user's own systemd manages. Nor is the mark enough, if it was meant for another program. */
static int find_delegated(char path[PATH_MAX], struct error *err)
{
    SCOPED_FREE char *only_us = text_format("%d\n", getpid());
    char members[32] = "";
    char mark = 0;

    if (!strcmp(strrchr(path, '/'), "/" CGROUP_SERVER))
        *strrchr(path, '/') = '\0';
    if (getxattr(path, "user.delegate", &mark, 1) != 1 || mark != '1')
        return fail_unusable(err, "the cgroup %s was not delegated", path);
    SCOPED_FREE char *file = text_format("%s/cgroup.procs", path);
    if (fd_read_text(AT_FDCWD, file, members, sizeof(members)) != 0 &&
        strcmp(members, only_us) != 0)
        return fail_unusable(err, "the cgroup %s is shared with other programs", path);
    return 0;
}

/* A move between two cgroups takes the right to write to the nearest one that is above both. */
static int check_reachable(const char *own, const char *path, struct error *err)
{
    size_t shared = 0;

    for (size_t i = 0;; i++) {
        if (strchr("/", own[i]) && strchr("/", path[i]))
            shared = i;
        if (!own[i] || own[i] != path[i])
            break;
    }
    SCOPED_FREE char *file = text_format("%.*s/cgroup.procs", (int)shared, path);
    if (access(file, W_OK) < 0)
        return fail_errno(err, "cannot move processes to the cgroup %s: cannot write to %s", path,
                          file);
    return 0;
}

static int check_usable(const char *path, struct error *err)
{
    static const char *const needed[] = {"cpu", "memory", "pids"};
    SCOPED_FD int root = open(path, O_PATH | O_DIRECTORY | O_CLOEXEC);

    /* Only the host's top cgroup has no type. */
    if (!is_cgroup(path) || faccessat(root, "cgroup.type", F_OK, 0) < 0)
        return fail_unusable(err, "%s is not a cgroup that can be delegated", path);
    if (access(path, W_OK) < 0 || faccessat(root, "cgroup.subtree_control", W_OK, 0) < 0)
        return fail_errno(err, "cannot write to the cgroup %s", path);
    for (size_t i = 0; i < ARRAY_LEN(needed); i++) {
        if (!cgroup_root_has_controller(root, needed[i]))
            return fail_unusable(err, "the cgroup %s lacks the %s controller", path, needed[i]);
    }
    return 0;
}

int cgroup_root_find(const char *setting, char path[PATH_MAX], struct error *err)
{
    char own[PATH_MAX];

    if (setting && !strcmp(setting, "none"))
        return fail_unusable(err, "cgroups are turned off");
    if (find_own(own, err) < 0)
        return -1;
    if (!cgroup_root_is_required(setting)) {
        if (find_delegated(memcpy(path, own, PATH_MAX), err) < 0)
            return -1;
    } else if (!realpath(setting, path)) {
        return fail_errno(err, "cannot open the cgroup %s", setting);
    }
    return check_usable(path, err) < 0 ? -1 : check_reachable(own, path, err);
}
