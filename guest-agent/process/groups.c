#include "guest-agent/process/groups.h"

#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <linux/sched.h>
#include <poll.h>
#include <sched.h>
#include <signal.h>
#include <stdio.h>
#include <string.h>
#include <sys/mount.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <sys/sysinfo.h>
#include <unistd.h>

#include "vmm/base/buffer.h"
#include "vmm/base/clock.h"
#include "vmm/base/fd.h"
#include "vmm/base/memory.h"

#define TOP "/sys/fs/cgroup"
/* Memory that commands may not use, kept for the agent's buffers and the kernel. */
#define MEMORY_RESERVE(free) MIN((free) / 4, 12 * MIB + (free) / 64)
/* A fork bomb is refused processes before it has used up all memory. */
#define MEMORY_PER_PROCESS (128 * KIB)
#define PROCESSES_MIN 256
#define PROCESSES_MAX 32768
#define QUIESCE_TIME (20 * SECOND)
/* A process in uninterruptible sleep cannot be frozen, and must not hold up the agent for long. */
#define FREEZE_TIME (500 * MILLISECOND)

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

/*
 * Makes `tasks` the top of the hierarchy that commands see, as in a container. The groups that a
 * container engine makes there are then within its limits, and are killed and frozen with it. A
 * namespace's top is the group of the process that makes it, so the agent steps in and out again.
 */
static int enter_namespace(int root, int tasks)
{
    if (fd_write_text(tasks, "cgroup.procs", "0") < 0 || unshare(CLONE_NEWCGROUP) < 0 ||
        fd_write_text(root, "cgroup.procs", "0") < 0 || umount2(TOP, MNT_DETACH) < 0)
        return -1;
    return mount("cgroup", TOP, "cgroup2", MS_NOSUID | MS_NODEV | MS_NOEXEC, NULL);
}

int groups_init(struct groups *groups, struct error *err)
{
    SCOPED_FD int root = open(TOP, O_PATH | O_CLOEXEC);
    struct group first;

    *groups = GROUPS_NONE;
    if (fd_write_text(root, "cgroup.subtree_control", "+cpu +cpuset +io +memory +pids") == 0)
        groups->tasks = make_group(root, "tasks");
    if (groups->tasks < 0 || set_limits(groups->tasks) < 0 ||
        enter_namespace(root, groups->tasks) < 0 ||
        fd_write_text(groups->tasks, "cgroup.subtree_control", "+memory") < 0)
        return fail_errno(err, "cannot set up control groups");
    if (group_create(groups, &first, 0, err) < 0)
        return -1;
    groups->spare = first;
    return 0;
}

/* Writes 1 to the file `control`, and waits up to `timeout` for `state` in cgroup.events. */
static void set_and_await(int group, const char *control, const char *state, int64_t timeout)
{
    const int64_t deadline = clock_now() + timeout;
    SCOPED_FD int events = openat(group, "cgroup.events", O_RDONLY | O_CLOEXEC);
    char text[64];

    if (events < 0 || fd_write_text(group, control, "1") < 0)
        return;
    do {
        ssize_t length = pread(events, text, sizeof(text) - 1, 0);
        text[MAX(length, 0)] = '\0';
    } while (!strstr(text, state) && fd_wait(events, POLLPRI, deadline) == 0);
}

void groups_quiesce(const struct groups *groups)
{
    set_and_await(groups->tasks, "cgroup.kill", "populated 0", QUIESCE_TIME);
}

int group_create(struct groups *groups, struct group *group, uint32_t command, struct error *err)
{
    for (struct leftover_group *each = groups->leftovers; each; each = each->next) {
        if (each->command == command)
            each->command = 0;
    }
    *group = groups->spare;
    groups->spare.fd = -1;
    if (group->fd >= 0 || groups->tasks < 0)
        return 0;
    group->number = ++groups->made;
    group->fd = make_group(groups->tasks, decimal(group->number).text);
    return group->fd < 0 ? fail_errno(err, "cannot make a control group") : 0;
}

/* Fails while the group has members. */
static bool remove_group(const struct groups *groups, unsigned number)
{
    return unlinkat(groups->tasks, decimal(number).text, AT_REMOVEDIR) == 0 || errno == ENOENT;
}

void group_release(struct groups *groups, struct group *group, uint32_t command)
{
    struct leftover_group **slot = &groups->leftovers;

    while (*slot) {
        struct leftover_group *each = *slot;
        if (remove_group(groups, each->number)) {
            *slot = each->next;
            free(each);
        } else {
            slot = &each->next;
        }
    }
    if (group->fd >= 0 && !remove_group(groups, group->number)) {
        *slot = memory_new(1, sizeof(**slot));
        **slot = (struct leftover_group){.command = command, .number = group->number};
    }
    fd_close(&group->fd);
}

struct group group_open_leftover(const struct groups *groups, uint32_t command)
{
    for (const struct leftover_group *each = groups->leftovers; each; each = each->next) {
        if (each->command == command)
            return (struct group){
                openat(groups->tasks, decimal(each->number).text, O_RDONLY | O_CLOEXEC),
                each->number};
    }
    return (struct group){.fd = -1};
}

pid_t group_fork(const struct group *group)
{
    struct clone_args args = {
        .flags = CLONE_INTO_CGROUP, .exit_signal = SIGCHLD, .cgroup = (unsigned)group->fd};

    return group->fd < 0 ? fork() : (pid_t)syscall(SYS_clone3, &args, sizeof(args));
}

/* Sends SIGTERM to the members of the group `name` in `parent`, and of the groups below it. */
static void terminate_members(int parent, const char *name)
{
    SCOPED_FD int group = openat(parent, name, O_RDONLY | O_DIRECTORY | O_CLOEXEC);
    SCOPED_FD int members = openat(group, "cgroup.procs", O_RDONLY | O_CLOEXEC);
    SCOPED_BUFFER struct buffer text = {0};
    struct error ignored;

    if (buffer_read_fd(&text, members, "a control group", MIB, &ignored) == 0 && text.size > 0) {
        char *next = text.data;
        for (long pid; (pid = strtol(next, &next, 10)) > 0;)
            kill((pid_t)pid, SIGTERM);
    }
    DIR *listing = fdopendir(group);
    if (!listing)
        return;
    /* cppcheck-suppress readdirCalled ; the stream is not shared */
    for (const struct dirent *entry; (entry = readdir(listing));) {
        if (entry->d_type == DT_DIR && strcmp(entry->d_name, ".") != 0 &&
            strcmp(entry->d_name, "..") != 0)
            terminate_members(group, entry->d_name);
    }
    group = -1; /* the listing owns it */
    closedir(listing);
}

void group_signal(const struct group *group, pid_t leader, int signal)
{
    /* The kernel can send only SIGKILL to a whole group. For SIGTERM the group is frozen, so that
     * no member forks a child that the list misses, or handles the signal twice. */
    const bool freezes = group->fd >= 0 && signal == SIGTERM;

    if (freezes)
        set_and_await(group->fd, "cgroup.freeze", "frozen 1", FREEZE_TIME);
    /* Until it has been executed, the leader may not have made its process group yet. */
    if (leader > 0 && kill(-leader, signal) < 0)
        kill(leader, signal);
    if (freezes) {
        terminate_members(group->fd, ".");
        (void)!fd_write_text(group->fd, "cgroup.freeze", "0");
    } else if (group->fd >= 0 && signal == SIGKILL) {
        /* If this fails, the host's deadline ends the VM. */
        (void)!fd_write_text(group->fd, "cgroup.kill", "1");
    }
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
