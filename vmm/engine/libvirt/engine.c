/* The libvirt engine: the qemu engine's machine as a transient domain, held by mayfly-libvirt. */
#include <errno.h>
#include <fcntl.h>
#include <poll.h>
#include <stdatomic.h>
#include <stdio.h>
#include <string.h>
#include <sys/socket.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "vmm/base/clock.h"
#include "vmm/base/fd.h"
#include "vmm/base/message.h"
#include "vmm/base/paths.h"
#include "vmm/engine/internal.h"
#include "vmm/engine/kvm_host.h"
#include "vmm/engine/qemu.h"
#include "vmm/engine/scratch.h"
#include "vmm/protocol/link.h"

/* The first start also has libvirt examine every QEMU that is installed. */
#define START_TIME_LIMIT (180 * SECOND)
/* libvirt gives a QEMU 10 s to obey SIGTERM. */
#define STOP_TIME_LIMIT (30 * SECOND)
#define KILL_TIME_LIMIT (15 * SECOND)
/* QEMU makes one connection for its console, and one for each device. */
#define CONNECTION_COUNT (1 + DEVICE_COUNT)

/* A start that is under way. */
struct start {
    struct vm *vm;
    const struct vm_spec *spec;
    const struct libvirt_uri *uri;
    int listener;
    int scratch;
    struct message_fds connections;
};

/* A true result is permanent: from then on every domain runs on KVM or fails to start. A server may
 * have been exposed on the basis that it has KVM. */
static bool has_kvm(void)
{
    static atomic_bool had_kvm;
    struct error ignored;

    if (!had_kvm && kvm_host_check(false, &ignored) == 0)
        had_kvm = true;
    return had_kvm;
}

static bool is_emulated(void)
{
    return !has_kvm();
}

static int check(bool afresh, struct error *err)
{
    const struct libvirt_uri *uri = libvirt_uri_chosen(err);
    char path[PATH_MAX];

    (void)afresh;
    if (!uri)
        return -1;
    if (paths_shipped(LIBVIRT_HELPER, path, err) < 0)
        return fail(err, ERROR_NOT_INSTALLED,
                    "this mayfly was built without libvirt: install libvirt-dev, and run make");
    if (uri->driver == LIBVIRT_EMBEDDED)
        return qemu_find(path, err);
    if (*uri->path && access(uri->path, F_OK) < 0)
        return fail_errno(err, "cannot find libvirt's socket %s (is its daemon running?)",
                          uri->path);
    return 0;
}

static int fail_unexpected_peer(struct error *err)
{
    return fail(err, ERROR_VM_FAILED, "something other than QEMU connected to the domain's socket");
}

/* QEMU connects in the order of its arguments, and then waits for the monitor to answer. */
static int accept_connection(struct start *start, struct error *err)
{
    /* cppcheck-suppress nullPointer ; the peer's address may be left out */
    SCOPED_FD int connection = accept4(start->listener, NULL, NULL, SOCK_CLOEXEC);
    struct child *qemu = &start->vm->emulator;
    struct ucred peer;
    socklen_t size = sizeof(peer);

    if (connection < 0 || getsockopt(connection, SOL_SOCKET, SO_PEERCRED, &peer, &size) < 0)
        return fail_errno(err, "cannot take QEMU's connection");
    if (peer.pid == 0)
        return fail(err, ERROR_ENGINE_UNAVAILABLE,
                    "libvirt's QEMU is outside this process id namespace, so its time and "
                    "confinement cannot be measured: run mayfly beside libvirt");
    if (start->connections.count == 0)
        qemu->pid = peer.pid;
    if (start->connections.count == CONNECTION_COUNT || peer.pid != qemu->pid)
        return fail_unexpected_peer(err);
    start->connections.fds[start->connections.count++] = fd_take(&connection);
    if (start->connections.count < CONNECTION_COUNT)
        return 0;
    /* If QEMU has already exited, libvirt will report why. */
    qemu->pidfd = (int)syscall(SYS_pidfd_open, qemu->pid, 0);
    if (qemu->pidfd < 0 && errno != ESRCH)
        return fail_errno(err, "cannot watch QEMU");
    if (qemu->pidfd >= 0 && start->uri->driver != LIBVIRT_EMBEDDED)
        (void)!message_send(start->vm->libvirt.control, "", 1,
                            &(struct message_fds){{qemu->pidfd}, 1}, 0);

    const int status = qemu_start_monitor(start->spec, start->scratch, &start->connections,
                                          &start->vm->monitor, err);
    /* QEMU must see its sockets close if the monitor fails. */
    for (size_t i = 0; i < CONNECTION_COUNT; i++)
        fd_close(&start->connections.fds[i]);
    return status;
}

/* QEMU cannot start without making all its connections, and the socket has now been unlinked. So if
 * there were no extra connections, all were QEMU's, even if others had access to the socket. */
static int finish_start(struct start *start, const char *name, struct error *err)
{
    struct vm *vm = start->vm;

    if (start->connections.count != CONNECTION_COUNT || fd_wait(start->listener, POLLIN, 0) == 0)
        return fail_unexpected_peer(err);
    confinement_measure(&vm->confinement, start->uri->driver, vm->emulator.pid);
    snprintf(vm->confinement.domain, sizeof(vm->confinement.domain), "%.31s", name);
    /* A user who names a libvirt has accepted its confinement. One that mayfly only discovered must
     * be a boundary. */
    if (!confinement_is_boundary(&vm->confinement) && !start->uri->is_named &&
        !start->spec->allow_weak_jail)
        return fail(
            err, ERROR_WEAK_JAIL,
            "the libvirt engine will not run here without --connect or --allow-weak-jail: %s",
            confinement_describe(&vm->confinement).text);
    return 0;
}

static int explain_missing_report(const struct libvirt_helper *helper, struct error *err)
{
    char output[512] = "";

    fd_read_text(AT_FDCWD, fd_path(helper->log).text, output, sizeof(output));
    output[strcspn(output, "\n")] = '\0';
    if (strstr(output, "libvirt") && strstr(output, ".so"))
        return fail(err, ERROR_ENGINE_UNAVAILABLE, "libvirt is missing: install libvirt0 (%s)",
                    output);
    return fail(err, ERROR_VM_FAILED, LIBVIRT_HELPER " ended without a report%s%s",
                *output ? ": " : "", output);
}

/* When the monitor fails, QEMU exits too. The monitor's report then explains more than
 * libvirt's. */
static int explain_failure(const struct start *start, const char *message, struct error *err)
{
    struct monitor *monitor = &start->vm->monitor;
    struct monitor_ending ending;

    if (monitor->process.pidfd >= 0 && monitor_await(monitor, clock_now(), &ending) &&
        ending.outcome != MONITOR_GUEST_STOPPED) {
        monitor_explain(&ending, true, err);
        return -1;
    }
    return fail(err, start->connections.count ? ERROR_VM_FAILED : ERROR_ENGINE_UNAVAILABLE, "%s",
                message);
}

/* Returns 1 once the domain has started. */
static int handle_report(struct start *start, struct error *err)
{
    SCOPED_MESSAGE_FDS struct message_fds fds = {0};
    struct libvirt_report report;
    ssize_t size;

    /* If the helper exited with a message unread, ECONNRESET comes first. Its reports can still be
     * read after that. */
    do
        size = message_receive(start->vm->libvirt.control, &report, sizeof(report), &fds, 0);
    while (size < 0 && errno == ECONNRESET);
    if (size != sizeof(report))
        return explain_missing_report(&start->vm->libvirt, err);
    report.text[sizeof(report.text) - 1] = '\0';
    if (report.type == REPORT_STARTED)
        return finish_start(start, report.text, err) < 0 ? -1 : 1;
    /* Accept descriptors only before the guest exists, since a guest could have influenced them. */
    if (report.type == REPORT_FAILED || fds.count != 1 || start->listener >= 0)
        return explain_failure(start, report.text, err);
    if (report.type == REPORT_CAPABILITIES)
        libvirt_keep_capabilities(start->uri, fds.fds[0]);
    else
        start->listener = fd_take(&fds.fds[0]);
    return 0;
}

static void start_close(struct start *start)
{
    fd_close(&start->listener);
    fd_close(&start->scratch);
    message_fds_close(&start->connections);
}

static int start_domain(const struct vm_spec *spec, struct vm *vm, struct error *err)
{
    const int64_t deadline = clock_now() + START_TIME_LIMIT;
    SCOPED(start_close)
    struct start start = {
        .vm = vm, .spec = spec, .uri = libvirt_uri_chosen(err), .listener = -1, .scratch = -1};
    int status = 0;

    vm->confinement.accelerated = has_kvm();
    if (!start.uri || (start.scratch = scratch_create(spec->vm_size.disk, err)) < 0 ||
        (!spec->snapshot && scratch_format(start.scratch, spec->vm_size.disk, err) < 0) ||
        libvirt_launch(&vm->libvirt, start.uri, spec, vm->confinement.accelerated, err) < 0)
        return -1;
    if (*vm->libvirt.folder &&
        libvirt_launch_cleaner(&vm->libvirt_cleaner, start.uri, &vm->libvirt, err) < 0)
        return -1;
    while (status == 0) {
        struct pollfd waits[] = {{start.listener, POLLIN, 0}, {vm->libvirt.control, POLLIN, 0}};
        const int ready = poll(waits, ARRAY_LEN(waits), clock_poll_timeout(deadline));

        if (ready < 0 && errno != EINTR)
            return fail_errno(err, "cannot wait for libvirt");
        if (ready == 0)
            return fail(err, ERROR_VM_FAILED, "libvirt did not start the domain in %d s",
                        (int)(START_TIME_LIMIT / SECOND));
        if (ready > 0)
            status = waits[0].revents ? accept_connection(&start, err) : handle_report(&start, err);
    }
    return MIN(status, 0);
}

/* Returns the helper's exit status, or -1. */
static int stop_helper(struct libvirt_helper *helper)
{
    if (helper->process.pidfd < 0)
        return -1;
    shutdown(helper->control, SHUT_RDWR);
    return child_wait(&helper->process, clock_now() + STOP_TIME_LIMIT);
}

/* Each step is a fallback for the one before. Killing a jailed helper also kills its QEMU. */
static void stop(struct vm *vm)
{
    struct libvirt_helper *helper = &vm->libvirt;

    if (*helper->folder && stop_helper(helper) > 128)
        stop_helper(&vm->libvirt_cleaner);
    libvirt_helper_destroy(&vm->libvirt_cleaner);
    libvirt_helper_destroy(helper);
    child_kill(&vm->emulator);
    if (vm->emulator.pidfd >= 0)
        (void)!fd_wait(vm->emulator.pidfd, POLLIN, clock_now() + KILL_TIME_LIMIT);
    fd_close(&vm->emulator.pidfd);
}

/* A daemon's QEMU may be another user's, which no signal of ours could stop. The guest has run by
 * now, so the helper's text is not passed on. */
static int freeze(struct vm *vm, bool frozen, struct error *err)
{
    const int control = vm->libvirt.control;
    const char order = frozen ? ORDER_SUSPEND : ORDER_RESUME;
    struct libvirt_report report;

    if (message_send(control, &order, 1, NULL, MSG_DONTWAIT) < 0 ||
        fd_wait(control, POLLIN, clock_now() + STOP_TIME_LIMIT) < 0 ||
        message_receive(control, &report, sizeof(report), NULL, MSG_DONTWAIT) != sizeof(report) ||
        report.type != REPORT_DONE)
        return fail(err, ERROR_HOST_ERROR, "libvirt did not %s the domain",
                    frozen ? "suspend" : "resume");
    return 0;
}

const struct engine engine_libvirt = {
    .name = "libvirt",
    .summary = "a transient domain, confined as libvirt is set up to",
    .is_emulated = is_emulated,
    .check = check,
    .start = start_domain,
    .stop = stop,
    .freeze = freeze,
};
