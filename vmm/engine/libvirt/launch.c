#include "vmm/engine/libvirt/launch.h"

#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <unistd.h>

#include "vmm/base/buffer.h"
#include "vmm/base/fd.h"
#include "vmm/base/message.h"
#include "vmm/base/pathname.h"
#include "vmm/base/paths.h"
#include "vmm/base/sha256.h"
#include "vmm/engine/arch.h"
#include "vmm/engine/qemu.h"
#include "vmm/jail/jail.h"

/* The embedded driver's default root, in the state folder, and the files that the root holds. */
#define DEFAULT_ROOT "libvirt"
#define CAPABILITIES "capabilities.xml"
#define SETTINGS "etc/qemu.conf"
#define CAPABILITIES_MAX (16 * MIB)

/* For copies of the kernel and the initramfs, and libvirt's own files. */
#define WORKSPACE_SIZE (256 * MIB)

extern const struct seccomp_filter seccomp_libvirt;

static const char *const argv[] = {LIBVIRT_HELPER, NULL};

static int open_root(const struct libvirt_uri *uri, struct error *err)
{
    if (!*uri->path)
        return paths_open_state(DEFAULT_ROOT, err);
    mkdir(uri->path, 0700);
    SCOPED_FD int root = open(uri->path, O_RDONLY | O_DIRECTORY | O_CLOEXEC);
    struct stat info;

    if (root < 0 || fstat(root, &info) < 0)
        return fail_errno(err, "cannot open the driver's root %s", uri->path);
    if (info.st_uid != geteuid() || info.st_mode & (S_IWGRP | S_IWOTH))
        return fail(err, ERROR_HOST_ERROR,
                    "the driver's root %s must be this user's own, and closed to others' writing",
                    uri->path);
    return fd_take(&root);
}

static int open_or_empty(int root, const char *name, struct error *err)
{
    int fd = openat(root, name, O_RDONLY | O_NONBLOCK | O_NOFOLLOW | O_CLOEXEC);

    if (fd < 0 && errno == ENOENT)
        fd = memfd_create("empty", MFD_CLOEXEC);
    return fd < 0 ? fail_errno(err, "cannot read %s in the driver's root", name) : fd;
}

void libvirt_keep_capabilities(const struct libvirt_uri *uri, int file)
{
    struct error ignored;
    SCOPED_BUFFER struct buffer text = {0};
    SCOPED_FD int root = open_root(uri, &ignored);
    SCOPED_FD int copy = openat(root, ".", O_WRONLY | O_TMPFILE | O_CLOEXEC, 0600);

    if (buffer_read_fd(&text, file, CAPABILITIES, CAPABILITIES_MAX, &ignored) < 0 ||
        fd_write_all(copy, text.data, text.size) < 0)
        return;
    unlinkat(root, CAPABILITIES, 0);
    (void)!linkat(AT_FDCWD, fd_path(copy).text, root, CAPABILITIES, AT_SYMLINK_FOLLOW);
}

static int prepare_embedded(struct libvirt_request *request, struct message_fds *fds,
                            const char *qemu, struct error *err)
{
    SCOPED_FD int root = open_root(&request->uri, err);

    if (root < 0 || (fds->fds[fds->count++] = open_or_empty(root, CAPABILITIES, err)) < 0 ||
        (fds->fds[fds->count++] = open_or_empty(root, SETTINGS, err)) < 0)
        return -1;
    snprintf(request->uri.path, sizeof(request->uri.path), JAIL_WORKSPACE "/driver");
    snprintf(request->folder, sizeof(request->folder),
             JAIL_WORKSPACE "/" FOLDER_PREFIX "1-000000000000");
    snprintf(request->qemu_folder, sizeof(request->qemu_folder), "%.*s",
             (int)(pathname_last(qemu) - qemu - 1), qemu);
    /* The name that libvirt's cache gives to this file. */
    snprintf(request->capabilities_name, sizeof(request->capabilities_name), "%s.xml",
             sha256_of(qemu, strlen(qemu)).hex);
    return 0;
}

static int spawn_jailed(struct libvirt_helper *helper, const char *program, int control,
                        const char *qemu, const struct vm_spec *spec, bool accelerated,
                        struct error *err)
{
    const int fds[] = {control, -1, helper->log};
    const char *const readable[] = {qemu,
                                    QEMU_READABLE,
                                    "/sys/devices/system/cpu",
                                    "/sys/devices/system/node",
                                    "/usr/share/libvirt",
                                    NULL};
    const char *const devices[] = {"/dev/null", "/dev/urandom", accelerated ? "/dev/kvm" : NULL,
                                   NULL};
    const struct jail_spec jail = {
        .program = program,
        .argv = argv,
        .fds = fds,
        .fd_count = ARRAY_LEN(fds),
        .readable = readable,
        .filter = &seccomp_libvirt,
        .workspace_size = WORKSPACE_SIZE,
        .devices = devices,
        .memory_max = spec->vm_size.memory + QEMU_ADDRESS_SPACE,
        .file_size_max = MAX(spec->vm_size.memory, WORKSPACE_SIZE),
    };

    if (jail_spawn(&jail, &helper->process, err) >= 0)
        return 0;
    if (err->code != ERROR_LAYER_FORBIDDEN)
        return fail_within(err, "cannot start libvirt's embedded driver");
    err->code = ERROR_ENGINE_UNAVAILABLE;
    return fail_within(err, "libvirt's embedded driver needs namespaces, so start libvirtd, or "
                            "give --connect qemu:///session");
}

static int prepare_for_daemon(struct libvirt_request *request, struct error *err)
{
    struct stat socket;

    /* A session's QEMU is the daemon's own user, and such a daemon cannot chown the socket to
     * it. */
    if (geteuid() == 0 && request->uri.driver == LIBVIRT_SESSION &&
        stat(request->uri.path, &socket) == 0)
        request->socket_owner = socket.st_uid;
    return folder_name(request->folder, err);
}

/* Only what libvirt needs to find a session's daemon, or to start one, which would inherit it. */
static void pick_environment(const char **picked, size_t size)
{
    static const char *const wanted[] = {"HOME=",
                                         "PATH=",
                                         "XDG_RUNTIME_DIR=",
                                         "XDG_CACHE_HOME=",
                                         "XDG_CONFIG_HOME=",
                                         "LIBVIRT_AUTOSTART="};
    size_t count = 0;

    for (char **entry = environ; *entry; entry++) {
        for (size_t i = 0; i < ARRAY_LEN(wanted) && count < size - 1; i++) {
            if (!strncmp(*entry, wanted[i], strlen(wanted[i])))
                picked[count++] = *entry;
        }
    }
    picked[count] = NULL;
}

/* The helper gets its own session, so that signals to the supervisor's process group miss it. */
static int spawn_unjailed(struct libvirt_helper *helper, const char *program, int control,
                          struct error *err)
{
    const int fds[] = {control, helper->log, helper->log};
    const char *environment[16];
    const struct child_spec spec = {.program = program,
                                    .argv = argv,
                                    .env = environment,
                                    .fds = fds,
                                    .fd_count = ARRAY_LEN(fds),
                                    .folder = "/",
                                    .outlives_parent = true};

    pick_environment(environment, ARRAY_LEN(environment));
    return child_spawn(&spec, &helper->process, err);
}

/* In the order of enum request_fd. */
static int open_files(struct message_fds *fds, struct error *err)
{
    if ((fds->fds[fds->count++] = paths_open_shipped("vmlinux", err)) < 0 ||
        (fds->fds[fds->count++] = paths_open_shipped("initramfs", err)) < 0)
        return -1;
    return 0;
}

/* Returns the helper's end of the control socket, with the request already queued on it. */
static int post_request(struct libvirt_helper *helper, const struct libvirt_request *request,
                        const struct message_fds *fds, struct error *err)
{
    int ends[2];

    if ((helper->log = memfd_create(LIBVIRT_HELPER, MFD_CLOEXEC)) < 0 ||
        socketpair(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0, ends) < 0)
        return fail_errno(err, "cannot start " LIBVIRT_HELPER);
    helper->control = ends[0];
    SCOPED_FD int theirs = ends[1];
    if (message_send(helper->control, request, sizeof(*request), fds, 0) < 0)
        return fail_errno(err, "cannot start " LIBVIRT_HELPER);
    return fd_take(&theirs);
}

int libvirt_launch(struct libvirt_helper *helper, const struct libvirt_uri *uri,
                   const struct vm_spec *spec, bool accelerated, struct error *err)
{
    struct libvirt_request request = {.uri = *uri,
                                      .socket_owner = (uid_t)-1,
                                      .supervisor = getpid(),
                                      .memory = spec->vm_size.memory,
                                      .cpus = spec->vm_size.cpus,
                                      .accelerated = accelerated};
    SCOPED_MESSAGE_FDS struct message_fds fds = {0};
    char program[PATH_MAX];
    char qemu[PATH_MAX];

    if (accelerated)
        snprintf(request.command_line, sizeof(request.command_line), "%s", arch_command_line);
    else
        arch_emulated_command_line(request.command_line, sizeof(request.command_line), spec);
    if (paths_shipped(LIBVIRT_HELPER, program, err) < 0 || open_files(&fds, err) < 0)
        return -1;
    const bool embedded = uri->driver == LIBVIRT_EMBEDDED;
    if (embedded ? qemu_find(qemu, err) < 0 || prepare_embedded(&request, &fds, qemu, err) < 0
                 : prepare_for_daemon(&request, err) < 0)
        return -1;
    SCOPED_FD int theirs = post_request(helper, &request, &fds, err);
    if (theirs < 0)
        return -1;
    if (embedded)
        return spawn_jailed(helper, program, theirs, qemu, spec, accelerated, err);
    memcpy(helper->folder, request.folder, sizeof(helper->folder));
    return spawn_unjailed(helper, program, theirs, err);
}

int libvirt_launch_cleaner(struct libvirt_helper *cleaner, const struct libvirt_uri *uri,
                           const struct libvirt_helper *helper, struct error *err)
{
    const struct message_fds fds = {.fds = {helper->process.pidfd}, .count = 1};
    struct libvirt_request request = {.uri = *uri, .is_cleaner = true};
    char program[PATH_MAX];

    memcpy(request.folder, helper->folder, sizeof(request.folder));
    SCOPED_FD int theirs = post_request(cleaner, &request, &fds, err);
    if (theirs < 0 || paths_shipped(LIBVIRT_HELPER, program, err) < 0)
        return -1;
    return spawn_unjailed(cleaner, program, theirs, err);
}

void libvirt_helper_destroy(struct libvirt_helper *helper)
{
    child_destroy(&helper->process);
    fd_close(&helper->control);
    fd_close(&helper->log);
}
