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
#include "vmm/engine/libvirt/launch.h"

#define HELPER_TIME (30 * SECOND)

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

static pid_t parent_of(pid_t pid)
{
    char folder[32];

    snprintf(folder, sizeof(folder), "/proc/%d", pid);
    return (pid_t)strtol(status_read(folder, "PPid").text, NULL, 10);
}

static bool is_child(pid_t pid, pid_t parent)
{
    return parent_of(pid) == parent;
}

/* A domain's folder is named for its supervisor, and is among QEMU's arguments. */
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

typedef bool relation(pid_t pid, pid_t other);

/* It is asked again once the process is held, so that a reused id is never taken. */
static void adopt(struct process_tree *process_tree, pid_t pid, relation *is_related, pid_t other)
{
    struct relative *relative = &process_tree->members[process_tree->count];
    SCOPED_FD int pidfd = (int)syscall(SYS_pidfd_open, pid, 0);
    char path[32];
    char arguments[PATH_MAX] = "";

    if (pidfd < 0 || !is_related(pid, other))
        return;
    snprintf(path, sizeof(path), "/proc/%d/cmdline", pid);
    fd_read_text(AT_FDCWD, path, arguments, sizeof(arguments));
    *relative = (struct relative){
        .pid = pid, .pidfd = fd_take(&pidfd), .is_daemons = is_related == is_domain};
    snprintf(relative->name, sizeof(relative->name), "%.63s", pathname_last(arguments));
    process_tree->count++;
}

static int adopt_all(struct process_tree *process_tree, relation *is_related, pid_t other,
                     struct error *err)
{
    DIR *listing = opendir("/proc");

    if (!listing)
        return fail_errno(err, "cannot list /proc");
    /* cppcheck-suppress readdirCalled ; the stream is not shared */
    for (const struct dirent *entry;
         process_tree->count < PROCESS_TREE_MAX && (entry = readdir(listing));) {
        const pid_t pid = (pid_t)strtol(entry->d_name, NULL, 10);
        if (pid > 0 && is_related(pid, other))
            adopt(process_tree, pid, is_related, other);
    }
    closedir(listing);
    return process_tree->count < PROCESS_TREE_MAX
               ? 0
               : fail(err, ERROR_TOO_LARGE, "a task has too many processes");
}

static int adopt_domain(struct process_tree *process_tree, pid_t supervisor, struct error *err)
{
    if (adopt_all(process_tree, is_domain, supervisor, err) < 0)
        return -1;
    for (size_t i = 0; i < process_tree->count; i++) {
        if (strstr(process_tree->members[i].name, "qemu"))
            return 0;
    }
    return fail(err, ERROR_HOST_ERROR, "the task's QEMU is not in sight in /proc");
}

int process_tree_find(struct process_tree *process_tree, pid_t ancestor, struct error *err)
{
    int status = adopt_all(process_tree, is_child, ancestor, err);

    for (size_t i = 0; status == 0 && i < process_tree->count; i++)
        status = adopt_all(process_tree, is_child, process_tree->members[i].pid, err);
    for (size_t i = 0; status == 0 && i < process_tree->count; i++) {
        if (!strcmp(process_tree->members[i].name, LIBVIRT_HELPER))
            return adopt_domain(process_tree, ancestor, err);
    }
    return status;
}

void process_tree_free(struct process_tree *process_tree)
{
    while (process_tree->count > 0) {
        struct relative *relative = &process_tree->members[--process_tree->count];
        if (!strcmp(relative->name, LIBVIRT_HELPER))
            (void)!fd_wait(relative->pidfd, POLLIN, clock_now() + HELPER_TIME);
        syscall(SYS_pidfd_send_signal, relative->pidfd, SIGKILL, NULL, 0);
        fd_close(&relative->pidfd);
    }
}
