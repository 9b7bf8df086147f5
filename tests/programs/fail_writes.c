/*
 * Usage: fail_writes PATTERN FAULT N REPORT PROGRAM [ARG...]
 *
 * Runs a program, and counts the calls by which it or any descendant changes a file whose path
 * matches the glob PATTERN. Call number N (from 1; 0 for none) suffers FAULT:
 *
 *   enospc, edquot, eio   it fails with that error
 *   full                  it and every later one fail with ENOSPC
 *   short                 a write stores half of its bytes and returns that count, as POSIX allows
 *   torn                  the same, and every later call fails with ENOSPC, as on a disk that fills
 *   read                  reads are counted instead of changes, and that one fails with EIO
 *
 * REPORT gets a line for each counted call: "ok" or "fault", the call's name, and the path. A file
 * with no name has the path "FOLDER/#INODE (deleted)". The exit status is the program's, and
 * SIGTERM, SIGINT and SIGHUP are passed on to it.
 *
 * It works by seccomp user notification, so it reaches static and jailed programs.
 */
#include <errno.h>
#include <fcntl.h>
#include <fnmatch.h>
#include <limits.h>
#include <linux/filter.h>
#include <linux/seccomp.h>
#include <poll.h>
#include <sched.h>
#include <signal.h>
#include <stdio.h>
#include <string.h>
#include <sys/ioctl.h>
#include <sys/prctl.h>
#include <sys/socket.h>
#include <sys/syscall.h>
#include <sys/uio.h>
#include <unistd.h>

#include "vmm/base/child.h"
#include "vmm/base/clock.h"
#include "vmm/base/fd.h"
#include "vmm/base/message.h"

#define NO_ARGUMENT (-1)
#define EXIT_BROKEN 99

enum kind {
    WRITE,        /* its arguments are a descriptor, bytes and a size */
    WRITE_VECTOR, /* a descriptor, iovecs and a count */
    CREATE,       /* counts only with O_CREAT or O_TMPFILE, in the argument after the path */
    CHANGE,
    READ,
};

#define CALL(name) #name, SYS_##name
static const struct call {
    const char *name;
    int number;
    enum kind kind;
    int fd, path, offset; /* which arguments those are */
} calls[] = {
    {CALL(write), WRITE, 0, NO_ARGUMENT, NO_ARGUMENT},
    {CALL(pwrite64), WRITE, 0, NO_ARGUMENT, 3},
    {CALL(writev), WRITE_VECTOR, 0, NO_ARGUMENT, NO_ARGUMENT},
    {CALL(pwritev), WRITE_VECTOR, 0, NO_ARGUMENT, 3},
    {CALL(pwritev2), WRITE_VECTOR, 0, NO_ARGUMENT, 3},
    {CALL(fsync), CHANGE, 0, NO_ARGUMENT, NO_ARGUMENT},
    {CALL(fdatasync), CHANGE, 0, NO_ARGUMENT, NO_ARGUMENT},
    {CALL(ftruncate), CHANGE, 0, NO_ARGUMENT, NO_ARGUMENT},
    {CALL(fallocate), CHANGE, 0, NO_ARGUMENT, NO_ARGUMENT},
    {CALL(sendfile), CHANGE, 0, NO_ARGUMENT, NO_ARGUMENT},
    {CALL(splice), CHANGE, 2, NO_ARGUMENT, NO_ARGUMENT},
    {CALL(copy_file_range), CHANGE, 2, NO_ARGUMENT, NO_ARGUMENT},
    {CALL(openat), CREATE, 0, 1, NO_ARGUMENT},
    {CALL(mkdirat), CHANGE, 0, 1, NO_ARGUMENT},
    {CALL(symlinkat), CHANGE, 1, 2, NO_ARGUMENT},
    {CALL(linkat), CHANGE, 2, 3, NO_ARGUMENT},
    {CALL(renameat), CHANGE, 2, 3, NO_ARGUMENT},
    {CALL(renameat2), CHANGE, 2, 3, NO_ARGUMENT},
#ifdef SYS_rename
    {CALL(mkdir), CHANGE, NO_ARGUMENT, 0, NO_ARGUMENT},
    {CALL(symlink), CHANGE, NO_ARGUMENT, 1, NO_ARGUMENT},
    {CALL(link), CHANGE, NO_ARGUMENT, 1, NO_ARGUMENT},
    {CALL(rename), CHANGE, NO_ARGUMENT, 1, NO_ARGUMENT},
#endif
    {CALL(read), READ, 0, NO_ARGUMENT, NO_ARGUMENT},
    {CALL(pread64), READ, 0, NO_ARGUMENT, NO_ARGUMENT},
    {CALL(preadv), READ, 0, NO_ARGUMENT, NO_ARGUMENT},
    {CALL(preadv2), READ, 0, NO_ARGUMENT, NO_ARGUMENT},
};

static const struct fault {
    const char *name;
    int error; /* 0 shortens a write */
    int later_error;
    bool of_reads;
} faults[] = {
    {"enospc", ENOSPC, 0, false},    {"edquot", EDQUOT, 0, false}, {"eio", EIO, 0, false},
    {"full", ENOSPC, ENOSPC, false}, {"short", 0, 0, false},       {"torn", 0, ENOSPC, false},
    {"read", EIO, 0, true},
};

struct plan {
    const char *pattern;
    const struct fault *fault;
    long target;
    long count;
    int report;
};

static struct child program;

static _Noreturn void die(const char *action)
{
    fprintf(stderr, "fail_writes: cannot %s: %s\n", action, strerror(errno));
    _exit(EXIT_BROKEN);
}

static void pass_on(int signal_number)
{
    kill(program.pid, signal_number);
}

/* Returns the descriptor on which the calls of this process and its descendants arrive. */
static int install_filter(bool of_reads)
{
    struct sock_filter code[2 * ARRAY_LEN(calls) + 2] = {
        BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(struct seccomp_data, nr))};
    unsigned short length = 1;

    for (size_t i = 0; i < ARRAY_LEN(calls); i++) {
        if ((calls[i].kind == READ) != of_reads)
            continue;
        code[length++] = (struct sock_filter)BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K,
                                                      (uint32_t)calls[i].number, 0, 1);
        code[length++] = (struct sock_filter)BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_USER_NOTIF);
    }
    code[length++] = (struct sock_filter)BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ALLOW);
    if (prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0) < 0)
        return -1;
    return (int)syscall(SYS_seccomp, SECCOMP_SET_MODE_FILTER, SECCOMP_FILTER_FLAG_NEW_LISTENER,
                        &(struct sock_fprog){length, code});
}

static int start_program(char **argv, bool of_reads)
{
    struct message_fds fds = {.count = 1};
    char byte = 0;
    int ends[2];

    if (socketpair(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0, ends) < 0)
        die("make a socket");
    program.pid =
        (pid_t)syscall(SYS_clone, CLONE_PIDFD | SIGCHLD, NULL, &program.pidfd, NULL, NULL);
    if (program.pid == 0) {
        fds.fds[0] = install_filter(of_reads);
        if (fds.fds[0] < 0 || prctl(PR_SET_PDEATHSIG, SIGKILL) < 0 ||
            message_send(ends[1], &byte, 1, &fds, 0) < 0)
            _exit(EXIT_BROKEN);
        execvp(argv[0], argv);
        _exit(127);
    }
    close(ends[1]);
    if (program.pid < 0 || message_receive(ends[0], &byte, 1, &fds, 0) != 1)
        die("start the program under a filter");
    return fds.fds[0];
}

/* A duplicate of one of a thread's descriptors. */
static int borrow_fd(pid_t thread, int fd)
{
    char path[32];
    char status[1024];

    snprintf(path, sizeof(path), "/proc/%d/status", thread);
    fd_read_text(AT_FDCWD, path, status, sizeof(status));
    const char *group = strstr(status, "\nTgid:");
    SCOPED_FD int process =
        group ? (int)syscall(SYS_pidfd_open, strtol(group + 6, NULL, 10), 0) : -1;

    return (int)syscall(SYS_pidfd_getfd, process, fd, 0);
}

static ssize_t peek(pid_t thread, uint64_t address, void *data, size_t size)
{
    return process_vm_readv(thread, &(struct iovec){data, size}, 1,
                            &(struct iovec){(void *)(uintptr_t)address, size}, 1, 0);
}

/* `file` is the call's descriptor, or -1 if its path starts from the working folder. */
static void find_path(const struct call *call, const struct seccomp_notif *request, int file,
                      char path[2 * PATH_MAX])
{
    char folder[PATH_MAX] = "";
    char name[PATH_MAX] = "";
    char working[32];

    snprintf(working, sizeof(working), "/proc/%u/cwd", request->pid);
    if (call->path != NO_ARGUMENT)
        peek((pid_t)request->pid, request->data.args[call->path], name, sizeof(name) - 1);
    if (*name != '/' && (file >= 0 || *name) &&
        readlink(file >= 0 ? fd_path(file).text : working, folder, sizeof(folder) - 1) < 0)
        *name = '\0';
    snprintf(path, (size_t)2 * PATH_MAX, "%s%s%s", folder, *folder && *name ? "/" : "", name);
}

/* Writes half of the first part, on the caller's behalf. Returns false if that is nothing. */
static bool write_half(const struct call *call, const struct seccomp_notif *request, int file,
                       struct seccomp_notif_resp *response)
{
    static char bytes[MIB];
    const __u64 *args = request->data.args;
    struct iovec part = {(void *)(uintptr_t)args[1], args[2]};

    if (call->kind == WRITE_VECTOR && peek((pid_t)request->pid, args[1], &part, sizeof(part)) < 0)
        return false;
    const ssize_t size = peek((pid_t)request->pid, (uintptr_t)part.iov_base, bytes,
                              MIN(part.iov_len / 2, sizeof(bytes)));
    if (size <= 0)
        return false;
    response->val = pwritev2(file, &(struct iovec){bytes, (size_t)size}, 1,
                             call->offset == NO_ARGUMENT ? -1 : (off_t)args[call->offset], 0);
    response->error = response->val < 0 ? -errno : 0;
    return true;
}

/* Returns false for a call that is to go ahead untouched. */
static bool inject(const struct plan *plan, const struct call *call,
                   const struct seccomp_notif *request, int file,
                   struct seccomp_notif_resp *response)
{
    const struct fault *fault = plan->fault;

    if (plan->target == 0 || plan->count < plan->target)
        return false;
    if (plan->count == plan->target && !fault->error && call->kind <= WRITE_VECTOR &&
        write_half(call, request, file, response))
        return true;
    response->error =
        -(plan->count == plan->target && fault->error ? fault->error : fault->later_error);
    return response->error != 0;
}

static bool intercept(struct plan *plan, const struct seccomp_notif *request,
                      struct seccomp_notif_resp *response)
{
    const struct call *call = calls;
    const __u64 *args = request->data.args;
    char path[2 * PATH_MAX];

    while (call->number != request->data.nr)
        call++;
    if (call->kind == CREATE && !(args[2] & O_CREAT) && (args[2] & O_TMPFILE) != O_TMPFILE)
        return false;
    SCOPED_FD int file =
        call->fd == NO_ARGUMENT ? -1 : borrow_fd((pid_t)request->pid, (int)args[call->fd]);
    find_path(call, request, file, path);
    if (fnmatch(plan->pattern, path, 0) != 0)
        return false;
    plan->count++;
    const bool injected = inject(plan, call, request, file, response);
    dprintf(plan->report, "%s %s %s\n", injected ? "fault" : "ok", call->name, path);
    return injected;
}

static void serve_one(struct plan *plan, int listener)
{
    struct seccomp_notif request = {0};

    /* Either ioctl fails if the caller has been killed or interrupted meanwhile. */
    if (ioctl(listener, SECCOMP_IOCTL_NOTIF_RECV, &request) < 0)
        return;
    struct seccomp_notif_resp response = {.id = request.id};
    if (!intercept(plan, &request, &response))
        response.flags = SECCOMP_USER_NOTIF_FLAG_CONTINUE;
    ioctl(listener, SECCOMP_IOCTL_NOTIF_SEND, &response);
}

int main(int argc, char **argv)
{
    struct plan plan = {0};

    for (size_t i = 0; argc > 5 && i < ARRAY_LEN(faults); i++) {
        if (strcmp(argv[2], faults[i].name) == 0)
            plan.fault = &faults[i];
    }
    if (!plan.fault) {
        fputs("usage: fail_writes PATTERN FAULT N REPORT PROGRAM [ARG...]\n", stderr);
        return EXIT_BROKEN;
    }
    plan.pattern = argv[1];
    plan.target = strtol(argv[3], NULL, 10);
    plan.report = open(argv[4], O_WRONLY | O_CREAT | O_TRUNC | O_CLOEXEC, 0600);
    if (plan.report < 0)
        die("open the report");

    const int listener = start_program(argv + 5, plan.fault->of_reads);
    struct pollfd waits[] = {{listener, POLLIN, 0}, {program.pidfd, POLLIN, 0}};
    signal(SIGTERM, pass_on);
    signal(SIGINT, pass_on);
    signal(SIGHUP, pass_on);
    while (!waits[1].revents) {
        if (poll(waits, ARRAY_LEN(waits), -1) > 0 && waits[0].revents & POLLIN)
            serve_one(&plan, listener);
    }
    return child_wait(&program, clock_now() + SECOND);
}
