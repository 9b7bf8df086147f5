#include "guest-agent/process/groups.h"

#include <fcntl.h>
#include <inttypes.h>
#include <linux/sched.h>
#include <poll.h>
#include <signal.h>
#include <stdio.h>
#include <string.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <sys/sysinfo.h>
#include <unistd.h>

#include "vmm/base/clock.h"
#include "vmm/base/fd.h"

/* Memory that commands may not use, kept for the agent's buffers and the kernel. */
#define MEMORY_RESERVE(free) MIN((free) / 4, 12 * MIB + (free) / 64)
/* A fork bomb is refused processes before it has used up all memory. */
#define MEMORY_PER_PROCESS (128 * KIB)
#define PROCESSES_MIN 256
#define PROCESSES_MAX 32768
#define QUIESCE_TIME (20 * SECOND)

struct number_text {
    char text[24];
};

static struct number_text decimal(uint64_t number)
{
    struct number_text result;

    snprintf(result.text, sizeof(result.text), "%" PRIu64, number);
    return result;
}

static int make_group(int parent, const char *name)
{
    return mkdirat(parent, name, 0755) < 0 ? -1 : openat(parent, name, O_RDONLY | O_CLOEXEC);
}

static int set_limits(int tasks)
{
    struct sysinfo memory;

    if (sysinfo(&memory) < 0)
        return -1;
    uint64_t available = (uint64_t)memory.freeram * memory.mem_unit;
    uint64_t processes = MIN(MAX(available / MEMORY_PER_PROCESS, PROCESSES_MIN), PROCESSES_MAX);
    if (fd_write_text(tasks, "memory.max", decimal(available - MEMORY_RESERVE(available)).text) < 0)
        return -1;
    return fd_write_text(tasks, "pids.max", decimal(processes).text);
}

int groups_init(struct groups *groups, struct error *err)
{
    SCOPED_FD int root = open("/sys/fs/cgroup", O_PATH | O_CLOEXEC);
    struct group first;

    *groups = GROUPS_NONE;
    if (fd_write_text(root, "cgroup.subtree_control", "+cpu +memory +pids") == 0)
        groups->tasks = make_group(root, "tasks");
    if (groups->tasks < 0 || set_limits(groups->tasks) < 0 ||
        fd_write_text(groups->tasks, "cgroup.subtree_control", "+memory") < 0)
        return fail_errno(err, "cannot set up control groups");
    if (group_create(groups, &first, err) < 0)
        return -1;
    groups->spare = first;
    return 0;
}

void groups_quiesce(const struct groups *groups)
{
    int64_t deadline = clock_now() + QUIESCE_TIME;
    SCOPED_FD int events = openat(groups->tasks, "cgroup.events", O_RDONLY | O_CLOEXEC);
    char text[64];

    if (events < 0 || fd_write_text(groups->tasks, "cgroup.kill", "1") < 0)
        return;
    do {
        ssize_t length = pread(events, text, sizeof(text) - 1, 0);
        text[MAX(length, 0)] = '\0';
    } while (strstr(text, "populated 1") && fd_wait(events, POLLPRI, deadline) == 0);
}

int group_create(struct groups *groups, struct group *group, struct error *err)
{
    *group = groups->spare;
    groups->spare.fd = -1;
    if (group->fd >= 0 || groups->tasks < 0)
        return 0;
    group->number = ++groups->made;
    group->fd = make_group(groups->tasks, decimal(group->number).text);
    return group->fd < 0 ? fail_errno(err, "cannot make a control group") : 0;
}

void group_release(const struct groups *groups, struct group *group)
{
    if (group->fd >= 0)
        unlinkat(groups->tasks, decimal(group->number).text, AT_REMOVEDIR);
    fd_close(&group->fd);
}

pid_t group_fork(const struct group *group)
{
    struct clone_args args = {
        .flags = CLONE_INTO_CGROUP, .exit_signal = SIGCHLD, .cgroup = (unsigned)group->fd};

    return group->fd < 0 ? fork() : (pid_t)syscall(SYS_clone3, &args, sizeof(args));
}

void group_kill(const struct group *group)
{
    /* If this fails, the host's deadline ends the VM. */
    if (group->fd >= 0 && fd_write_text(group->fd, "cgroup.kill", "1") < 0)
        return;
}

int64_t group_oom_kills(const struct group *group)
{
    static const char key[] = "\noom_kill ";
    char text[256];

    if (group->fd < 0 || fd_read_text(group->fd, "memory.events", text, sizeof(text)) < 0)
        return 0;
    const char *line = strstr(text, key);
    return line ? strtoll(line + strlen(key), NULL, 10) : 0;
}
