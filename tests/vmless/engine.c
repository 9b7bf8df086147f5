/*
 * An engine for tests, which starts no VM. It runs the real agent in a jail on the host, in the
 * place of the monitor, so a sandbox costs three small processes. The linker gives it the place and
 * the name of the qemu engine (see rules.mk). No shipped program has it.
 *
 * The guest's root is an empty tmpfs with the host's /usr, read-only. If the state folder has a
 * folder named "shared", every guest has it at /shared, so that a test can watch its commands.
 */
#include <fcntl.h>
#include <net/if.h>
#include <stdio.h>
#include <string.h>
#include <sys/ioctl.h>
#include <sys/mount.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <unistd.h>

#include "vmm/base/fd.h"
#include "vmm/base/paths.h"
#include "vmm/engine/internal.h"
#include "vmm/jail/jail.h"
#include "vmm/jail/namespaces.h"

static const char *const host_folders[] = {
    "/usr", "/bin", "/sbin", "/lib", "/lib64", "/etc/alternatives", NULL};
static const char *const devices[] = {"/dev/null", "/dev/zero", "/dev/urandom", "/dev/tty", NULL};

/* Each of these makes the same path below the working directory. */

static int bind_folder(const char *path)
{
    if (access(path, F_OK) < 0)
        return 0;
    return mkdir(path + 1, 0777) < 0 ? -1 : mount(path, path + 1, NULL, MS_BIND | MS_REC, NULL);
}

static int bind_device(const char *path)
{
    return mknod(path + 1, S_IFREG, 0) < 0 ? -1 : mount(path, path + 1, NULL, MS_BIND, NULL);
}

static int write_file(const char *path, const char *text)
{
    SCOPED_FD int fd = open(path + 1, O_WRONLY | O_CREAT | O_CLOEXEC, 0666);

    return fd < 0 ? -1 : fd_write_all(fd, text, strlen(text));
}

static int fill_root(void)
{
    static const char *const folders[] = {"dev",       "dev/pts", "dev/shm", "etc",  "home",
                                          "home/user", "root",    "shared",  "task", "tmp"};
    int status = 0;

    for (size_t i = 0; i < ARRAY_LEN(folders); i++)
        status |= mkdir(folders[i], 0777);
    for (const char *const *path = host_folders; *path; path++)
        status |= bind_folder(*path);
    for (const char *const *path = devices; *path; path++)
        status |= bind_device(*path);
    return status | bind_folder("/proc") | symlink("/proc/self/fd", "dev/fd") |
           symlink("fd/0", "dev/stdin") | symlink("fd/1", "dev/stdout") |
           symlink("fd/2", "dev/stderr") | mount("devpts", "dev/pts", "devpts", 0, "ptmxmode=666") |
           write_file("/etc/passwd", "root:x:0:0::/root:/bin/sh\n"
                                     "user:x:1000:1000::/home/user:/bin/sh\n") |
           write_file("/etc/group", "root:x:0:\nuser:x:1000:\n") |
           write_file("/etc/hosts", "127.0.0.1 localhost\n");
}

static int bring_up_loopback(void)
{
    struct ifreq request = {.ifr_name = "lo", .ifr_flags = IFF_UP};
    SCOPED_FD int fd = socket(AF_INET, SOCK_DGRAM | SOCK_CLOEXEC, 0);

    return ioctl(fd, SIOCSIFFLAGS, &request);
}

/* Returns a detached mount of the shared folder, or -1 if there is none. */
static int open_shared_folder(void)
{
    char state[PATH_MAX];
    struct error ignored;
    SCOPED_FD int folder = paths_state(state, &ignored) < 0 ? -1 : open(state, O_PATH | O_CLOEXEC);

    return open_tree(folder, "shared", OPEN_TREE_CLONE | OPEN_TREE_CLOEXEC);
}

__typeof__(namespaces_set_up) __real_namespaces_set_up, __wrap_namespaces_set_up;

/* Runs in a new jail, before it drops its privileges. Gives the agent's jail a writable root. */
int __wrap_namespaces_set_up(const struct jail_spec *spec, uid_t owner, gid_t group,
                             struct error *err)
{
    if (spec->readable != host_folders)
        return __real_namespaces_set_up(spec, owner, group, err);
    SCOPED_FD int shared = open_shared_folder();

    if (__real_namespaces_set_up(spec, owner, group, err) < 0)
        return -1;
    umask(0);
    if (mount("tmpfs", JAIL_WORKSPACE, "tmpfs", 0, "mode=777") < 0 || chdir(JAIL_WORKSPACE) < 0 ||
        fill_root() < 0 ||
        (shared >= 0 && move_mount(shared, "", AT_FDCWD, "shared", MOVE_MOUNT_F_EMPTY_PATH) < 0) ||
        chroot(".") < 0 || bring_up_loopback() < 0)
        return fail_errno(err, "cannot make the guest's root");
    umask(022);
    return 0;
}

static int start(const struct vm_spec *spec, struct vm *vm, struct error *err)
{
    char program[PATH_MAX];
    int ends[2];

    (void)spec;
    if (paths_shipped("vmless-agent", program, err) < 0)
        return -1;
    if (socketpair(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0, ends) < 0)
        return fail_errno(err, "cannot start the agent");
    vm->monitor.control = ends[0];
    SCOPED_FD int theirs = ends[1];
    const int fds[] = {-1, -1, -1, [MONITOR_FD_CONTROL] = theirs};
    const struct jail_spec jail = {.program = program,
                                   .argv = (const char *const[]){"mayfly-monitor", NULL},
                                   .fds = fds,
                                   .fd_count = ARRAY_LEN(fds),
                                   .readable = host_folders,
                                   .workspace_size = MIB,
                                   .devices = devices};
    return jail_spawn(&jail, &vm->monitor.process, err);
}

static int check(bool afresh, struct error *err)
{
    (void)afresh;
    (void)err;
    return 0;
}

const struct engine __wrap_engine_qemu = {
    .name = "qemu",
    .summary = "no VM at all: only for tests",
    .check = check,
    .start = start,
};
