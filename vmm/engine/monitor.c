#include "vmm/engine/monitor.h"

#include <errno.h>
#include <fcntl.h>
#include <linux/capability.h>
#include <poll.h>
#include <signal.h>
#include <stdio.h>
#include <string.h>
#include <sys/socket.h>
#include <sys/syscall.h>
#include <sys/wait.h>
#include <unistd.h>

#include "vmm/base/clock.h"
#include "vmm/base/fd.h"
#include "vmm/base/message.h"
#include "vmm/base/paths.h"
#include "vmm/base/room.h"
#include "vmm/engine/root_disk.h"
#include "vmm/jail/jail.h"

_Static_assert(MONITOR_FD_COUNT + LAYERS_MAX <= JAIL_FDS_MAX, "a monitor gets every layer");

#define QUOTE_MAX 200
#define START_TIME_LIMIT (60 * SECOND)
#define REQUEST_TIME_LIMIT (10 * SECOND)

struct monitor_launch monitor_launch_for(enum monitor_mode mode, const struct vm_size *vm_size)
{
    struct monitor_launch launch = {
        .config = {.mode = mode,
                   .cpus = vm_size->cpus,
                   .memory = vm_size->memory,
                   .disk = vm_size->disk},
    };

    for (size_t i = 0; i < ARRAY_LEN(launch.fds); i++)
        launch.fds[i] = -1;
    return launch;
}

/* Opened with CAP_SYS_ADMIN, a page map would also show the host's physical addresses. */
static int open_page_map(pid_t pid)
{
    struct __user_cap_header_struct header = {.version = _LINUX_CAPABILITY_VERSION_3};
    struct __user_cap_data_struct own[_LINUX_CAPABILITY_U32S_3];
    struct __user_cap_data_struct fewer[_LINUX_CAPABILITY_U32S_3];
    char path[32];

    if (syscall(SYS_capget, &header, own) < 0)
        return -1;
    memcpy(fewer, own, sizeof(fewer));
    fewer[CAP_TO_INDEX(CAP_SYS_ADMIN)].effective &= ~CAP_TO_MASK(CAP_SYS_ADMIN);
    const bool is_admin = memcmp(fewer, own, sizeof(own)) != 0;
    if (is_admin && syscall(SYS_capset, &header, fewer) < 0)
        return -1;
    snprintf(path, sizeof(path), "/proc/%d/pagemap", pid);
    const int map = open(path, O_RDONLY | O_CLOEXEC);
    if (is_admin)
        syscall(SYS_capset, &header, own);
    return map;
}

/* See control.h. If the monitor has failed instead, its report is left to be read. */
static void send_page_map(const struct monitor *monitor)
{
    char bytes[2];

    if (fd_wait(monitor->control, POLLIN, clock_now() + START_TIME_LIMIT) < 0 ||
        recv(monitor->control, bytes, sizeof(bytes), MSG_PEEK) != 1 ||
        recv(monitor->control, bytes, 1, 0) != 1)
        return;
    SCOPED_FD int map = open_page_map(monitor->process.pid);
    (void)!message_send(monitor->control, bytes, 1, &(struct message_fds){{map}, map >= 0}, 0);
}

int monitor_start(struct monitor *monitor, const struct monitor_launch *launch, struct error *err)
{
    static const char *const argv[] = {"mayfly-monitor", NULL};
    char program[PATH_MAX];
    struct monitor_config config = launch->config;
    int fds[MONITOR_FD_COUNT + LAYERS_MAX];
    SCOPED_FD int index = -1;
    int ends[2];

    if (paths_shipped(argv[0], program, err) < 0 ||
        root_disk_describe(launch->fds[MONITOR_FD_ROOT], launch->layers, &config, &index, err) < 0)
        return -1;
    if (socketpair(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0, ends) < 0)
        return fail_errno(err, "cannot start the monitor");
    monitor->control = ends[0];
    SCOPED_FD int theirs = ends[1];
    if (message_send(monitor->control, &config, sizeof(config), NULL, 0) < 0)
        return fail_errno(err, "cannot start the monitor");

    memcpy(fds, launch->fds, sizeof(launch->fds));
    fds[MONITOR_FD_CONTROL] = theirs;
    if (launch->layers) {
        fds[MONITOR_FD_ROOT] = index;
        memcpy(fds + MONITOR_FD_COUNT, launch->layers->fds, launch->layers->count * sizeof(*fds));
    }
    const struct jail_spec jail = {
        .program = program,
        .argv = argv,
        .fds = fds,
        .fd_count = MONITOR_FD_COUNT + layer_files_count(launch->layers),
        /* A template is the largest file that it writes: the disk, the memory, then the machine's
         * state. */
        .file_size_max =
            launch->config.disk +
            (launch->config.mode == MONITOR_TEMPLATE ? launch->config.memory + MIB : 0),
        .file_size_ceiling = VM_DISK_MAX, /* see vm_attach_volume() */
    };
    if (jail_spawn(&jail, &monitor->process, err) < 0)
        return fail_within(err, "cannot start the monitor");
    fd_close(&theirs);
    if (launch->config.wants_page_map)
        send_page_map(monitor);
    if (fds[MONITOR_FD_SCRATCH] >= 0 &&
        (monitor->scratch = open(fd_path(fds[MONITOR_FD_SCRATCH]).text, O_PATH | O_CLOEXEC)) < 0)
        return fail_errno(err, "cannot open the scratch disk again");
    return 0;
}

void monitor_destroy(struct monitor *monitor)
{
    child_destroy(&monitor->process);
    fd_close(&monitor->control);
    fd_close(&monitor->scratch);
}

int monitor_request(struct monitor *monitor, struct monitor_request request, int fd)
{
    const struct message_fds fds = {.fds = {fd}, .count = 1};
    int64_t deadline = clock_now() + REQUEST_TIME_LIMIT;

    while (message_send(monitor->control, &request, sizeof(request), &fds, MSG_DONTWAIT) < 0) {
        if (errno == EPIPE || errno == ECONNRESET)
            break;
        if (errno != EAGAIN || fd_wait(monitor->control, POLLOUT, deadline) < 0)
            return -1;
    }
    return 0;
}

int monitor_connect_socket(struct monitor *monitor, uint32_t port, int socket, struct error *err)
{
    if (monitor_request(monitor, (struct monitor_request){MONITOR_CONNECT, port}, socket) < 0)
        return fail_errno(err, "cannot connect to the guest");
    return 0;
}

int monitor_connect(struct monitor *monitor, uint32_t port, struct error *err)
{
    int ends[2];

    if (socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC | SOCK_NONBLOCK, 0, ends) < 0)
        return fail_errno(err, "cannot connect to the guest");
    SCOPED_FD int ours = ends[0];
    SCOPED_FD int theirs = ends[1];

    return monitor_connect_socket(monitor, port, theirs, err) < 0 ? -1 : fd_take(&ours);
}

/* Leaves the child unreaped, so that its usage can still be read. */
static void describe_death(const struct child *process, struct monitor_ending *ending)
{
    siginfo_t info = {0};

    if (process->pidfd >= 0 && fd_wait(process->pidfd, POLLIN, clock_now() + SECOND) == 0)
        waitid(P_PIDFD, (id_t)process->pidfd, &info, WEXITED | WNOWAIT | WNOHANG);
    if (info.si_pid == 0 || info.si_code == CLD_EXITED)
        snprintf(ending->text, sizeof(ending->text), "it ended without a report");
    else if (info.si_status == SIGSYS)
        snprintf(ending->text, sizeof(ending->text), "it was killed for a forbidden system call");
    else
        snprintf(ending->text, sizeof(ending->text), "it was killed by signal %d", info.si_status);
    ending->outcome = MONITOR_DIED;
}

/* Returns the size of the last report, 0 if there will be none, and -1 at the deadline. */
static ssize_t receive_report(struct monitor *monitor, int64_t deadline,
                              struct monitor_report *report)
{
    for (;;) {
        if (fd_wait(monitor->control, POLLIN, deadline) < 0)
            return -1;
        ssize_t size =
            message_receive(monitor->control, report, sizeof(*report), NULL, MSG_DONTWAIT);
        /* If the monitor exited with a message unread, ECONNRESET comes first. Its reports can
         * still be read after that. */
        if (size < 0 && errno == ECONNRESET)
            continue;
        if (size < (ssize_t)offsetof(struct monitor_report, text) ||
            report->outcome >= MONITOR_DIED)
            return 0;
        if (report->outcome != MONITOR_JAILED)
            return size;
        if (monitor->exposed)
            return 0;
        monitor->exposed = true;
    }
}

bool monitor_await(struct monitor *monitor, int64_t deadline, struct monitor_ending *ending)
{
    const size_t header = offsetof(struct monitor_report, text);
    struct monitor_report report;
    ssize_t size = receive_report(monitor, deadline, &report);

    if (size < 0)
        return false;
    ending->tainted = size > 0 && monitor->exposed;
    if (size == 0) {
        describe_death(&monitor->process, ending);
        return true;
    }

    size_t length = 0;
    for (size_t i = 0; i < (size_t)size - header; i++) {
        char c = report.text[i];
        if (c != '\r')
            ending->text[length++] = (char)(c == '\n' || (c >= ' ' && c <= '~') ? c : '?');
    }
    ending->text[length] = '\0';
    ending->outcome = report.outcome;
    ending->cause = report.cause > 0 && report.cause <= EHWPOISON ? report.cause : EIO;
    return true;
}

/* The line of a console that best says why the boot failed. */
static const char *find_failure_line(const char *console)
{
    static const char *const marks[] = {"mayfly-agent: ", "Kernel panic"};
    const char *last = console;

    for (size_t i = 0; i < ARRAY_LEN(marks); i++) {
        const char *found = strstr(console, marks[i]);
        if (found)
            return found;
    }
    for (const char *at = console; *at; at++) {
        if (at[0] == '\n' && at[1] != '\n' && at[1] != '\0')
            last = at + 1;
    }
    return last;
}

static int quote_length(const char *line)
{
    return (int)MIN(strcspn(line, "\n"), QUOTE_MAX);
}

void monitor_explain(const struct monitor_ending *ending, bool booting, struct error *err)
{
    const char *text = ending->text;
    bool stopped = ending->outcome == MONITOR_GUEST_STOPPED;
    const char *what = ending->outcome == MONITOR_GUEST_FAULT
                           ? "the guest broke its machine's rules"
                           : "the VM's monitor failed";

    if (ending->outcome == MONITOR_DISK_FAILED) {
        errno = ending->cause;
        room_set_error(err,
                       room_ran_out(errno)
                           ? "the sandbox ended because the host cannot store its writes"
                           : "the sandbox ended because the host cannot read or write its disk");
    } else if (booting && ending->outcome == MONITOR_BAD_SNAPSHOT) {
        error_set(err, ERROR_VM_FAILED,
                  "a template is damaged: delete templates/ in the state folder");
    } else if (stopped && booting) {
        text = quote_length(find_failure_line(text)) ? find_failure_line(text)
                                                     : "it stopped without a word";
        error_set(err, ERROR_BOOT_FAILED, "the guest failed to boot: %.*s", quote_length(text),
                  text);
    } else if (stopped && strstr(text, "Kernel panic")) {
        error_set(err, ERROR_GUEST_PANIC, "the guest kernel panicked");
    } else if (stopped) {
        error_set(err, ERROR_VM_STOPPED, "the VM stopped before the sandbox had finished");
    } else if (booting || !ending->tainted) {
        error_set(err, ERROR_VM_FAILED, "%s: %.*s", what, quote_length(text), text);
    } else {
        /* Once a command has run, the guest may control even the monitor's message, so omit it. */
        error_set(err, ERROR_VM_FAILED, "%s", what);
    }
}
