/* mayfly-libvirt: holds one domain for a supervisor. It is the only program that links libvirt. */
#include <errno.h>
#include <fcntl.h>
#include <poll.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdio.h>
#include <string.h>
#include <sys/sendfile.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/un.h>
#include <unistd.h>

#include "vmm/base/child.h"
#include "vmm/base/clock.h"
#include "vmm/base/fd.h"
#include "vmm/base/thread.h"
#include "vmm/engine/libvirt/helper/helper.h"

#define CONTROL STDIN_FILENO
/* How long the helper waits for libvirt once the supervisor has gone. */
#define CLEANUP_SECONDS 25

static atomic_int qemu_pidfd = -1;

int helper_report(enum report_type type, const char *text, int fd, struct error *err)
{
    const struct message_fds fds = {.fds = {fd}, .count = fd >= 0};
    struct libvirt_report report = {.type = type};

    snprintf(report.text, sizeof(report.text), "%s", text);
    if (message_send(CONTROL, &report, sizeof(report), &fds, 0) < 0)
        return fail_errno(err, "cannot reach the supervisor");
    return 0;
}

int helper_copy(const char *first, int from, int folder, const char *name, struct error *err)
{
    SCOPED_FD int to = openat(folder, name, O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0600);
    ssize_t copied = 1;

    if (to < 0 || fchmod(to, 0644) < 0 || (first && fd_write_all(to, first, strlen(first)) < 0))
        copied = -1;
    while (copied > 0)
        copied = sendfile(to, from, NULL, GIB);
    return copied < 0 ? fail_errno(err, "cannot write libvirt's copy of %s", name) : 0;
}

/* Only the socket's owner can connect. The system libvirt changes the owner to QEMU's user. */
static int listen_for_qemu(const struct libvirt_request *request, struct error *err)
{
    struct sockaddr_un address = {.sun_family = AF_UNIX};
    SCOPED_FD int listener = socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC | SOCK_NONBLOCK, 0);

    snprintf(address.sun_path, sizeof(address.sun_path), "%s/" FOLDER_SOCKET, request->folder);
    if (listener < 0 || bind(listener, (struct sockaddr *)&address, sizeof(address)) < 0 ||
        chmod(address.sun_path, 0600) < 0 ||
        chown(address.sun_path, request->socket_owner, (gid_t)-1) < 0 || listen(listener, 8) < 0)
        return fail_errno(err, "cannot listen on %s", address.sun_path);
    return helper_report(REPORT_LISTENING, "", listener, err);
}

static void unlink_files(const struct libvirt_request *request)
{
    if (request->uri.driver == LIBVIRT_SYSTEM)
        folder_empty(request->folder);
    else
        folder_remove(request->folder);
}

/* Once *folder is open, there may be a domain. */
static int start(const struct libvirt_request *request, const struct message_fds *fds,
                 virConnectPtr connection, int *folder, virDomainPtr *domain, struct error *err)
{
    folder_sweep(request->folder, domain_end, connection);
    /* Copy the boot files, because libvirt changes their owner and security label. */
    if ((*folder = folder_make(request->folder, err)) < 0 ||
        helper_copy(NULL, fds->fds[REQUEST_FD_KERNEL], *folder, FOLDER_KERNEL, err) < 0 ||
        helper_copy(NULL, fds->fds[REQUEST_FD_INITRAMFS], *folder, FOLDER_INITRAMFS, err) < 0 ||
        listen_for_qemu(request, err) < 0)
        return -1;
    *domain = domain_create(connection, request, err);
    unlink_files(request);
    if (!*domain || domain_run(*domain, err) < 0)
        return -1;
    return helper_report(REPORT_STARTED, virDomainGetName(*domain), -1, err);
}

static void await_supervisor_close(void)
{
    (void)!fd_wait(CONTROL, POLLRDHUP, NO_DEADLINE);
}

/* Returns when the supervisor has closed its end. */
static void serve_orders(virDomainPtr domain)
{
    struct message_fds fds;
    struct error ignored;
    char order;

    while (TEMP_FAILURE_RETRY(message_receive(CONTROL, &order, 1, &fds, 0)) == 1) {
        if (fds.count) {
            qemu_pidfd = fds.fds[0];
            continue;
        }
        const int status =
            order == ORDER_SUSPEND ? virDomainSuspend(domain) : virDomainResume(domain);
        (void)!helper_report(status < 0 ? REPORT_FAILED : REPORT_DONE, "", -1, &ignored);
    }
}

/* If the daemon hangs during cleanup, kills QEMU (if permitted) and exits, so that neither process
 * stays for ever. */
static void *run_watchdog(void *request)
{
    struct message_fds qemu;
    char byte;

    await_supervisor_close();
    nanosleep(&(struct timespec){.tv_sec = CLEANUP_SECONDS}, NULL);
    /* It is still unread if the start itself has hung. */
    if (message_receive(CONTROL, &byte, 1, &qemu, MSG_DONTWAIT) == 1 && qemu.count == 1)
        qemu_pidfd = qemu.fds[0];
    child_kill(&(struct child){.pidfd = qemu_pidfd});
    unlink_files(request);
    _exit(1);
}

/* Blocks termination signals and discards output. Only the supervisor decides when the sandbox
 * ends, even when a signal is sent to every process of a service. */
static int detach_process(struct error *err)
{
    SCOPED_FD int null = open("/dev/null", O_WRONLY | O_CLOEXEC);
    sigset_t signals;

    sigemptyset(&signals);
    sigaddset(&signals, SIGHUP);
    sigaddset(&signals, SIGINT);
    sigaddset(&signals, SIGPIPE);
    sigaddset(&signals, SIGTERM);
    if (sigprocmask(SIG_SETMASK, &signals, NULL) < 0 || null < 0 || dup2(null, STDOUT_FILENO) < 0 ||
        dup2(null, STDERR_FILENO) < 0)
        return fail_errno(err, "cannot start mayfly-libvirt");
    return 0;
}

static void clear_up(const struct libvirt_request *request, virConnectPtr connection)
{
    unlink_files(request);
    if (request->uri.driver != LIBVIRT_EMBEDDED)
        domain_await_end(request, connection);
    folder_remove(request->folder);
}

static void hold_domain(const struct libvirt_request *request, struct message_fds *fds)
{
    struct error err;
    struct error ignored;
    virConnectPtr connection = request->uri.driver == LIBVIRT_EMBEDDED
                                   ? embedded_connect(request, fds, &err)
                                   : domain_connect(&request->uri, &err);
    SCOPED_FD int folder = -1;
    virDomainPtr domain = NULL;
    const bool started = connection && start(request, fds, connection, &folder, &domain, &err) == 0;

    message_fds_close(fds);
    if (started)
        serve_orders(domain);
    else
        (void)!helper_report(REPORT_FAILED, err.message, -1, &ignored);
    if (folder >= 0)
        clear_up(request, connection);
}

static void clean_up_after(const struct libvirt_request *request, int helper_pidfd)
{
    await_supervisor_close();
    (void)!fd_wait(helper_pidfd, POLLIN, NO_DEADLINE);
    clear_up(request, NULL);
}

static size_t descriptors_for(const struct libvirt_request *request)
{
    if (request->is_cleaner)
        return 1;
    return request->uri.driver == LIBVIRT_EMBEDDED ? REQUEST_FD_COUNT : REQUEST_FD_INITRAMFS + 1;
}

int main(void)
{
    static struct libvirt_request request;
    struct message_fds fds;
    struct error err;
    struct error ignored;

    if (message_receive(CONTROL, &request, sizeof(request), &fds, 0) != sizeof(request) ||
        fds.count != descriptors_for(&request)) {
        fputs("mayfly-libvirt is started by mayfly, for its libvirt engine\n", stderr);
        return 2;
    }
    if (detach_process(&err) < 0 ||
        (request.uri.driver == LIBVIRT_EMBEDDED && embedded_fork(&err) < 0) ||
        thread_start(run_watchdog, &request, &err) < 0)
        (void)!helper_report(REPORT_FAILED, err.message, -1, &ignored);
    else if (request.is_cleaner)
        clean_up_after(&request, fds.fds[0]);
    else
        hold_domain(&request, &fds);
    /* Skip exit handlers, which would tear libvirt down while its threads still run. */
    _exit(0);
}
