#include "vmm/verify/process_tree.h"

#include <dirent.h>
#include <fcntl.h>
#include <poll.h>
#include <signal.h>
#include <stdio.h>
#include <string.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "vmm/base/clock.h"
#include "vmm/base/fd.h"
#include "vmm/base/pathname.h"
#include "vmm/base/spawner.h"
#include "vmm/engine/libvirt/launch.h"

#define HELPER_TIMEOUT (30 * SECOND)

struct status_field status_read(const char *folder, const char *name)
{
    struct status_field field = {""};
    char path[PATH_MAX];
    char text[8 * KIB] = "\n";
    char key[64];

    snprintf(path, sizeof(path), "%s/status", folder);
    snprintf(key, sizeof(key), "\n%s:\t", name);
    const char *line =
        fd_read_text(AT_FDCWD, path, text + 1, sizeof(text) - 1) > 0 ? strstr(text, key) : NULL;
    if (line)
        snprintf(field.text, sizeof(field.text), "%.*s", (int)strcspn(line + strlen(key), "\n"),
                 line + strlen(key));
    return field;
}

/* A server's spawner is left out, since it is part of the server. */
static bool is_child(pid_t pid, pid_t parent)
{
    char folder[32];

    snprintf(folder, sizeof(folder), "/proc/%d", pid);
    return strtol(status_read(folder, "PPid").text, NULL, 10) == parent &&
           strcmp(status_read(folder, "Name").text, SPAWNER_PROCESS) != 0;
}

/* Whether `pid` is the QEMU of this supervisor's libvirt domain. The domain's folder has the
 * supervisor's pid in its name, and appears in QEMU's arguments. */
static bool is_domain(pid_t pid, pid_t supervisor)
{
    char arguments[16 * KIB];
    char path[32];
    char mark[32];

    snprintf(path, sizeof(path), "/proc/%d/cmdline", pid);
    const int length = snprintf(mark, sizeof(mark), "/" FOLDER_PREFIX "%d-", supervisor);
    const ssize_t size = fd_read_text(AT_FDCWD, path, arguments, sizeof(arguments));
    return size > 0 && strstr(pathname_last(arguments), "qemu") &&
           memmem(arguments, (size_t)size, mark, (size_t)length);
}

/* A forked supervisor or recorder keeps its parent's arguments. It only sets its thread's name,
 * which the kernel cuts to 15 bytes. */
static void read_name(struct process_info *process)
{
    char path[32];
    char arguments[PATH_MAX] = "";

    snprintf(path, sizeof(path), "/proc/%d/cmdline", process->pid);
    fd_read_text(AT_FDCWD, path, arguments, sizeof(arguments));
    snprintf(path, sizeof(path), "/proc/%d", process->pid);
    const struct status_field thread = status_read(path, "Name");
    snprintf(process->name, sizeof(process->name), "%.63s",
             !strncmp(thread.text, SUPERVISOR, 15) ? SUPERVISOR
             : !strcmp(thread.text, RECORDER)      ? RECORDER
                                                   : pathname_last(arguments));
}

typedef bool relation(pid_t pid, pid_t other);

/* Tests the relation again after opening the pidfd, in case the pid was reused meanwhile. */
static void add_process(struct process_tree *process_tree, pid_t pid, relation *is_related,
                        pid_t other)
{
    struct process_info *process = &process_tree->members[process_tree->count];
    SCOPED_FD int pidfd = (int)syscall(SYS_pidfd_open, pid, 0);

    if (pidfd < 0 || !is_related(pid, other))
        return;
    *process = (struct process_info){
        .pid = pid, .pidfd = fd_take(&pidfd), .from_libvirt_daemon = is_related == is_domain};
    read_name(process);
    process_tree->count++;
}

static int add_related(struct process_tree *process_tree, relation *is_related, pid_t other,
                       struct error *err)
{
    DIR *listing = opendir("/proc");

    if (!listing)
        return fail_errno(err, "cannot list /proc");
    for (const struct dirent *entry;
         /* cppcheck-suppress readdirCalled ; the stream is not shared */
         process_tree->count < PROCESS_TREE_MAX && (entry = readdir(listing));) {
        const pid_t pid = (pid_t)strtol(entry->d_name, NULL, 10);
        if (pid > 0 && is_related(pid, other))
            add_process(process_tree, pid, is_related, other);
    }
    closedir(listing);
    return process_tree->count < PROCESS_TREE_MAX
               ? 0
               : fail(err, ERROR_TOO_LARGE, "a sandbox has too many processes");
}

static int add_domain(struct process_tree *process_tree, pid_t supervisor, struct error *err)
{
    if (add_related(process_tree, is_domain, supervisor, err) < 0)
        return -1;
    for (size_t i = 0; i < process_tree->count; i++) {
        if (strstr(process_tree->members[i].name, "qemu"))
            return 0;
    }
    return fail(err, ERROR_HOST_ERROR, "the sandbox's QEMU is not in sight in /proc");
}

int process_tree_find(struct process_tree *process_tree, pid_t ancestor, struct error *err)
{
    int status = add_related(process_tree, is_child, ancestor, err);

    for (size_t i = 0; status == 0 && i < process_tree->count; i++)
        status = add_related(process_tree, is_child, process_tree->members[i].pid, err);
    const struct process_info *supervisor = process_tree_member(process_tree, SUPERVISOR);
    if (status == 0 && supervisor && process_tree_member(process_tree, LIBVIRT_HELPER))
        return add_domain(process_tree, supervisor->pid, err);
    return status;
}

const struct process_info *process_tree_member(const struct process_tree *process_tree,
                                               const char *name)
{
    for (size_t i = 0; i < process_tree->count; i++) {
        if (!strcmp(process_tree->members[i].name, name))
            return &process_tree->members[i];
    }
    return NULL;
}

void process_tree_free(struct process_tree *process_tree)
{
    while (process_tree->count > 0) {
        struct process_info *process = &process_tree->members[--process_tree->count];
        if (!strcmp(process->name, LIBVIRT_HELPER))
            (void)!fd_wait(process->pidfd, POLLIN, clock_now() + HELPER_TIMEOUT);
        syscall(SYS_pidfd_send_signal, process->pidfd, SIGKILL, NULL, 0);
        fd_close(&process->pidfd);
    }
}
