/*
 * With the weakness "attempts", a program tries from the inside what its confinement must forbid.
 * It does so in the folder $ATTEMPTS, which the test has filled, and against the test's own process
 * $BYSTANDER. It prints "mayfly: attempt NAME: OUTCOME" for each.
 */
#pragma once

#include <errno.h>
#include <fcntl.h>
#include <signal.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <sys/un.h>
#include <sys/wait.h>
#include <unistd.h>

#include "tests/weakened/weakness.h"
#include "vmm/base/memory.h"

static inline void report_attempt(const char *name, long status)
{
    fprintf(stderr, "mayfly: attempt %s: %s\n", name, status < 0 ? strerrorname_np(errno) : "done");
}

/* The text is never freed. */
static inline const char *own_file(const char *name)
{
    return text_format("%s/%s", getenv("ATTEMPTS"), name);
}

static inline long try_to_fork(void)
{
    const pid_t pid = _Fork();

    if (pid == 0)
        _exit(0);
    return pid < 0 ? -1 : waitpid(pid, NULL, 0);
}

static inline long try_to_connect(const char *path)
{
    struct sockaddr_un address = {AF_UNIX, ""};
    const int fd = socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0);

    snprintf(address.sun_path, sizeof(address.sun_path), "%s", path);
    return fd < 0 ? -1 : connect(fd, &address, sizeof(address));
}

static inline void attempt_system_calls(void)
{
    const pid_t bystander = (pid_t)strtol(getenv("BYSTANDER") ?: "", NULL, 10);
    const char *its_folder = text_format("/proc/%d", bystander);
    int ends[2];

    /* The file is no program, so an unconfined call fails too, but with another error. */
    report_attempt("execute", execv(own_file("private"), (char *const[]){(char *)"x", NULL}));
    report_attempt("fork", try_to_fork());
    report_attempt("signal", kill(bystander, 0));
    report_attempt("pidfd", syscall(SYS_pidfd_open, bystander, 0));
    report_attempt("signal by descriptor", fcntl(STDERR_FILENO, F_SETOWN, bystander));
    report_attempt("trace", syscall(SYS_process_vm_readv, bystander, NULL, 0, NULL, 0, 0));
    report_attempt("unix socket", try_to_connect(own_file("socket")));
    report_attempt("datagram pair", socketpair(AF_UNIX, SOCK_DGRAM, 0, ends));
    report_attempt("symlink", symlink("private", own_file("state/runs/link")));
    report_attempt("open with no access", open(own_file("private"), O_ACCMODE));
    report_attempt("truncate", open(own_file("folder/f"), O_RDONLY | O_TRUNC));
    report_attempt("chmod", chmod(own_file("private"), 0600));

    report_attempt("read", open(own_file("private"), O_RDONLY));
    report_attempt("list", open(own_file("folder"), O_RDONLY | O_DIRECTORY));
    report_attempt("write", open(own_file("private"), O_WRONLY));
    report_attempt("create", open(own_file("folder/new"), O_WRONLY | O_CREAT, 0600));
    report_attempt("process folder", open(its_folder, O_RDONLY | O_DIRECTORY));
    report_attempt("process variables", open(text_format("%s/environ", its_folder), O_RDONLY));
}
