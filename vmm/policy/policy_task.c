#include "vmm/policy/policy_task.h"

#include <errno.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

#include "vmm/base/fd.h"
#include "vmm/base/pathname.h"
#include "vmm/base/paths.h"
#include "vmm/policy/history.h"

static struct policy_task task_of_path(const char *path)
{
    struct policy_task task;

    snprintf(task.id, sizeof(task.id), "mcp-%.16s", sha256_of(path, strlen(path)).hex);
    return task;
}

int policy_task_find(const struct policy *policy, const char *named, struct policy_task *task,
                     struct error *err)
{
    char folder[PATH_MAX] = "/";
    char path[PATH_MAX];
    char link[64];

    if ((*named != '/' && !getcwd(folder, sizeof(folder))) || !pathname_fold(folder, named, path))
        return fail_errno(err, "cannot find the full path of %s", named);

    /* A policy is often updated by pointing a link at a new file, as Kubernetes and Nix do. The
     * task id must survive that. So the id that a path first gave is stored, in a symbolic link
     * named for that path. */
    snprintf(link, sizeof(link), "%s.link", task_of_path(path).id);
    SCOPED_FD int tasks = paths_open_state(HISTORY_FOLDER, err);
    if (tasks < 0)
        return -1;
    *task = task_of_path(policy->path);
    if (symlinkat(task->id, tasks, link) == 0 ||
        (errno == EEXIST && readlinkat(tasks, link, task->id, sizeof(task->id) - 1) > 0))
        return 0;
    return fail_errno(err,
                      "cannot record the task of %s as " HISTORY_FOLDER "/%s in the state folder",
                      named, link);
}
