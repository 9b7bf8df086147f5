/* Runs libvirt's QEMU driver in this process, inside a jail that can write only to its
 * workspace. */
#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <stdio.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/stat.h>
#include <sys/wait.h>
#include <unistd.h>

#include "vmm/base/fd.h"
#include "vmm/base/thread.h"
#include "vmm/engine/libvirt/helper/helper.h"
#include "vmm/jail/jail.h"

#define DRIVER_CACHE "cache/qemu/capabilities"

/* There is no virtlogd here. A core limit of 1 also stops dumps to a pipe. The first line that sets
 * a name wins. */
static const char settings[] = "stdio_handler = \"file\"\nmax_core = 1\nseccomp_sandbox = 1\n";

int embedded_fork(struct error *err)
{
    /* QEMU runs as the same user. It must not escape its seccomp filter by tracing this process or
     * the driver. */
    const pid_t driver = prctl(PR_SET_DUMPABLE, 0, 0, 0, 0) < 0 ? -1 : fork();

    if (driver <= 0)
        return driver < 0 ? fail_errno(err, "cannot start the embedded driver") : 0;
    close_range(0, ~0U, 0);
    for (pid_t ended = 0; ended != driver && (ended >= 0 || errno == EINTR);)
        ended = wait(NULL);
    _exit(0);
}

static void *run_events(void *unused)
{
    while (virEventRunDefaultImpl() == 0)
        continue;
    return unused;
}

static int populate_root(const struct libvirt_request *request, const struct message_fds *fds,
                         const char *capabilities, struct error *err)
{
    static const char *const folders[] = {"etc", "cache", "cache/qemu", DRIVER_CACHE};

    if (mkdir(request->uri.path, 0700) < 0 || chdir(request->uri.path) < 0 ||
        setenv("PATH", request->qemu_folder, 1) < 0 || setenv("HOME", JAIL_WORKSPACE, 1) < 0)
        return fail_errno(err, "cannot prepare the embedded driver");
    for (size_t i = 0; i < ARRAY_LEN(folders); i++) {
        if (mkdir(folders[i], 0700) < 0)
            return fail_errno(err, "cannot prepare the embedded driver");
    }
    if (helper_copy(settings, fds->fds[REQUEST_FD_SETTINGS], AT_FDCWD, "etc/qemu.conf", err) < 0 ||
        helper_copy(NULL, fds->fds[REQUEST_FD_CAPABILITIES], AT_FDCWD, capabilities, err) < 0)
        return -1;
    /* Zero the file's time, so that share_capabilities() can tell if libvirt rewrites it. */
    if (utimensat(AT_FDCWD, capabilities, (const struct timespec[2]){{0}}, 0) < 0)
        return fail_errno(err, "cannot prepare the embedded driver");
    return 0;
}

/* libvirt takes seconds to probe QEMU's capabilities, so the supervisor caches the result. */
static int share_capabilities(virConnectPtr connection, const char *path, struct error *err)
{
    SCOPED_FREE char *text = virConnectGetCapabilities(connection);
    SCOPED_FD int file = open(path, O_RDONLY | O_CLOEXEC);
    struct stat info;

    if (!text || file < 0 || fstat(file, &info) < 0 || info.st_mtime == 0)
        return 0;
    return helper_report(REPORT_CAPABILITIES, "", file, err);
}

virConnectPtr embedded_connect(const struct libvirt_request *request, const struct message_fds *fds,
                               struct error *err)
{
    char capabilities[PATH_MAX];

    snprintf(capabilities, sizeof(capabilities), DRIVER_CACHE "/%s", request->capabilities_name);
    if (populate_root(request, fds, capabilities, err) < 0)
        return NULL;
    if (virInitialize() < 0 || virEventRegisterDefaultImpl() < 0) {
        error_set(err, ERROR_HOST_ERROR, "libvirt cannot start its event loop");
        return NULL;
    }
    if (thread_start(run_events, NULL, err) < 0)
        return NULL;
    virConnectPtr connection = domain_connect(&request->uri, err);
    if (!connection)
        error_prefix(err, "the embedded driver, which is in libvirt-daemon-driver-qemu, failed");
    return connection && share_capabilities(connection, capabilities, err) == 0 ? connection : NULL;
}
