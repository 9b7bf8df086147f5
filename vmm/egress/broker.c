#include "vmm/egress/broker.h"

#include <errno.h>
#include <fcntl.h>
#include <poll.h>
#include <sched.h>
#include <signal.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/socket.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "vmm/base/calendar.h"
#include "vmm/base/fd.h"
#include "vmm/base/message.h"
#include "vmm/base/paths.h"
#include "vmm/base/reaper.h"
#include "vmm/egress/egress_audit.h"
#include "vmm/egress/plan.h"
#include "vmm/egress/trust.h"
#include "vmm/jail/jail.h"
#include "vmm/protocol/relay.h"

/* These bound what one sandbox adds to the audit log. A request and its CONNECT make up to four
 * events. */
#define EVENTS_PER_REQUEST 4
#define DENIALS_MAX 10000
/* How long the broker has to report its last events after it is told to stop. */
#define STOP_GRACE SECOND

typedef int spawner(const char *program, const int fds[2], struct child *child, struct error *err);

static int spawn_jailed(const char *program, const int fds[2], struct child *child,
                        struct error *err)
{
    static const char *const libraries[] = {"/lib",       "/lib64",           "/usr/lib",
                                            "/usr/lib64", "/etc/ld.so.cache", NULL};
    const int all[] = {-1, -1, -1, [EGRESS_PLAN_FD] = fds[0], [EGRESS_CONTROL_FD] = fds[1]};
    const struct jail_spec spec = {.program = program,
                                   .argv = (const char *const[]){BROKER_PROGRAM, NULL},
                                   .fds = all,
                                   .fd_count = ARRAY_LEN(all),
                                   .readable = libraries,
                                   .memory_max = GIB};

    return jail_spawn(&spec, child, err);
}

/* The gateway is not jailed. It needs our environment and files to find secrets, proxies and name
 * servers. */
static int spawn_unjailed(const char *program, const int fds[2], struct child *child,
                          struct error *err)
{
    const pid_t parent = getpid();
    int pidfd = -1;
    const pid_t pid = (pid_t)syscall(SYS_clone, CLONE_PIDFD | SIGCHLD, NULL, &pidfd, NULL, NULL);

    if (pid < 0)
        return fail_errno(err, "cannot start %s", program);
    if (pid > 0) {
        *child = (struct child){.pid = pid, .pidfd = pidfd};
        return 0;
    }
    const int plan = fcntl(fds[0], F_DUPFD, EGRESS_CONTROL_FD + 1);
    const int control = fcntl(fds[1], F_DUPFD, EGRESS_CONTROL_FD + 1);
    const int null = open("/dev/null", O_RDWR);
    if (prctl(PR_SET_PDEATHSIG, SIGKILL, 0, 0, 0) == 0 && getppid() == parent && setsid() >= 0 &&
        dup2(null, STDIN_FILENO) >= 0 && dup2(null, STDOUT_FILENO) >= 0 &&
        dup2(null, STDERR_FILENO) >= 0 && dup2(plan, EGRESS_PLAN_FD) >= 0 &&
        dup2(control, EGRESS_CONTROL_FD) >= 0 && close_range(EGRESS_CONTROL_FD + 1, ~0U, 0) == 0)
        execl(program, GATEWAY_PROGRAM, "serve", NULL);
    _exit(127);
}

static int start_child(struct broker_child *child, const char *name, spawner *spawn,
                       json_object *plan, struct error *err)
{
    char program[PATH_MAX];
    size_t size;
    const char *text = json_format(plan, false, &size);
    SCOPED_FD int file = memfd_create("plan", MFD_CLOEXEC);
    int ends[2];

    if (paths_shipped(name, program, err) < 0)
        return -1;
    if (file < 0 || fd_write_at(file, text, size, 0) < 0 ||
        socketpair(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0, ends) < 0)
        return fail_errno(err, "cannot start %s", name);
    child->control = ends[0];
    SCOPED_FD int theirs = ends[1];
    return spawn(program, (const int[]){file, theirs}, &child->process, err);
}

static int await_greeting(const struct broker_child *child, const char *name, enum error_code code,
                          int cancel, struct greeting *greeting, struct error *err)
{
    struct pollfd waits[] = {{child->control, POLLIN, 0}, {cancel, POLLIN, 0}};

    if (TEMP_FAILURE_RETRY(poll(waits, ARRAY_LEN(waits), -1)) < 0)
        return fail_errno(err, "cannot wait for %s", name);
    if (waits[1].revents)
        return fail(err, ERROR_INTERRUPTED, "the task was interrupted");
    if (message_receive(child->control, greeting, sizeof(*greeting), NULL, 0) != sizeof(*greeting))
        return fail(err, ERROR_HOST_ERROR, "%s did not start: are its libraries installed?", name);
    greeting->text[sizeof(greeting->text) - 1] = '\0';
    return greeting->failed ? fail(err, code, "%s", greeting->text) : 0;
}

/* Our own environment may hold a secret. A core limit of 1, unlike 0, also stops dumps to a
 * pipe. */
static int forbid_core_dumps(struct error *err)
{
    struct rlimit limit = {0};
    const bool known = getrlimit(RLIMIT_CORE, &limit) == 0;

    limit.rlim_cur = MIN(limit.rlim_max, 1);
    return known && setrlimit(RLIMIT_CORE, &limit) == 0 ? 0
                                                        : fail_errno(err, "cannot stop core dumps");
}

static int start_children(struct broker *broker, int cancel, struct error *err)
{
    struct greeting greeting;

    if (forbid_core_dumps(err) < 0 ||
        start_child(&broker->gateway, GATEWAY_PROGRAM, spawn_unjailed, broker->plan, err) < 0 ||
        trust_gather(broker->plan, err) < 0)
        return -1;
    json_object_object_del(broker->plan, "private");
    if (start_child(&broker->proxy, BROKER_PROGRAM, spawn_jailed, broker->plan, err) < 0 ||
        await_greeting(&broker->gateway, GATEWAY_PROGRAM, ERROR_EGRESS_UNAVAILABLE, cancel,
                       &greeting, err) < 0 ||
        await_greeting(&broker->proxy, BROKER_PROGRAM, ERROR_HOST_ERROR, cancel, &greeting, err) <
            0 ||
        buffer_printf(&broker->bundle, err, "%s", greeting.text) < 0)
        return -1;
    return trust_append_for_guest(broker->plan, &broker->bundle, err);
}

struct broker *broker_start(json_object *plan, int cancel, struct error *err)
{
    SCOPED_BROKER struct broker *broker = malloc(sizeof(*broker));

    if (!broker) {
        json_release(&plan);
        (void)fail_memory(err);
        return NULL;
    }
    *broker = (struct broker){.plan = plan,
                              .proxy = {CHILD_NONE, -1},
                              .gateway = {CHILD_NONE, -1},
                              .denials = json_new_array()};
    return start_children(broker, cancel, err) < 0 ? NULL : TAKE(broker);
}

/* Opens a connection to the guest's relay, and hands it to the broker with a new channel to the
 * gateway. If the broker's socket is full, the connection is dropped. The relay then asks for
 * another. */
static int add_connection(struct broker *broker, struct error *err)
{
    const struct connection_message message = {broker->sandbox_end};
    SCOPED_FD int connection = broker->hooks.open_connection(broker->hooks.context, err);
    int ends[2];

    if (connection < 0)
        return -1;
    if (socketpair(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0, ends) < 0)
        return fail_errno(err, "cannot make a channel for the broker");
    SCOPED_MESSAGE_FDS struct message_fds gateway_fds = {{ends[0]}, 1};
    SCOPED_MESSAGE_FDS struct message_fds broker_fds = {{fd_take(&connection), ends[1]}, 2};
    if (message_send(broker->gateway.control, &message, sizeof(message), &gateway_fds, 0) < 0)
        return fail(err, ERROR_HOST_ERROR, GATEWAY_PROGRAM " ended abnormally");
    (void)!message_send(broker->proxy.control, &message, sizeof(message), &broker_fds,
                        MSG_DONTWAIT);
    return 0;
}

/* Receives and records one event. Returns 1, or 0 once the broker has exited, or -1. */
static int receive_event(struct broker *broker, struct error *err)
{
    const uint64_t requests = (uint64_t)plan_number(broker->plan, "max_requests");
    struct broker_event event;
    const char *name;
    ssize_t size = message_receive(broker->proxy.control, &event, sizeof(event), NULL, 0);

    if (size < 0 && errno == ECONNRESET)
        return 1; /* it exited with messages unread; its own events still follow */
    if (size == 0)
        return 0;
    SCOPED_JSON json_object *details =
        size == sizeof(event) ? egress_audit_describe(broker->plan, &event, &name) : NULL;
    if (!details)
        return fail(err, ERROR_HOST_ERROR, BROKER_PROGRAM " broke the protocol");
    if (event.type == BROKER_DENIED)
        egress_audit_deny(broker->denials, json_get_text(details, "target"), event.reason);
    if (broker->hooks.record(broker->hooks.context, name, details, err) < 0)
        return -1;
    if (event.type == BROKER_DENIED && ++broker->denied == DENIALS_MAX)
        return fail(err, ERROR_TOO_LARGE, "%d of its requests were denied", DENIALS_MAX);
    if (++broker->events > EVENTS_PER_REQUEST * (requests + DENIALS_MAX))
        return fail(err, ERROR_TOO_LARGE, "it opened too many connections (network.max_requests)");
    return 1;
}

static int serve_loop(struct broker *broker, struct error *err)
{
    struct pollfd waits[] = {{broker->proxy.control, POLLIN, 0},
                             {broker->connection_requests, POLLIN, 0},
                             {broker->gateway.process.pidfd, POLLIN, 0}};
    int status = 1;
    char byte;

    for (int i = 0; i < RELAY_SPARE_CONNECTIONS; i++) {
        if (add_connection(broker, err) < 0)
            return -1;
    }
    while (status > 0) {
        if (TEMP_FAILURE_RETRY(poll(waits, ARRAY_LEN(waits), -1)) < 0)
            return fail_errno(err, "cannot wait for the broker");
        if (waits[0].revents)
            status = receive_event(broker, err);
        else if (waits[2].revents)
            return fail(err, ERROR_HOST_ERROR, GATEWAY_PROGRAM " ended abnormally");
        else if (read(broker->connection_requests, &byte, 1) != 1)
            waits[1].fd = -1;
        else if (add_connection(broker, err) < 0)
            return -1;
    }
    if (status == 0 && !broker->stopping)
        return fail(err, ERROR_HOST_ERROR, BROKER_PROGRAM " ended abnormally");
    return status;
}

static void *serve(void *context)
{
    struct broker *broker = context;
    struct error err;

    if (serve_loop(broker, &err) < 0)
        broker->failure = err;
    child_kill(&broker->proxy.process);
    if (broker->failure.code) {
        SCOPED_JSON json_object *details = json_new_object();
        json_set_text(details, "error", error_code_name(broker->failure.code));
        json_set_text(details, "message", broker->failure.message);
        (void)!broker->hooks.record(broker->hooks.context, "egress_ended", details, &err);
        /* The guest's relay then fails its clients. */
        shutdown(broker->connection_requests, SHUT_RDWR);
    }
    return NULL;
}

int broker_serve(struct broker *broker, const struct broker_hooks *hooks, int connection_requests,
                 int64_t timeout, struct error *err)
{
    sigset_t all;
    sigset_t before;

    broker->hooks = *hooks;
    broker->connection_requests = connection_requests;
    broker->sandbox_end = timeout == NO_DEADLINE ? NO_DEADLINE : calendar_now() + timeout;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &before);
    errno = pthread_create(&broker->thread, NULL, serve, broker);
    broker->serving = errno == 0;
    pthread_sigmask(SIG_SETMASK, &before, NULL);
    return broker->serving ? 0 : fail_errno(err, "cannot start a thread for the broker");
}

void broker_stop(struct broker *broker)
{
    if (broker->serving) {
        broker->stopping = true;
        shutdown(broker->proxy.control, SHUT_WR);
        const bool overdue =
            fd_wait(broker->proxy.process.pidfd, POLLIN, clock_now() + STOP_GRACE) < 0;
        child_kill(&broker->proxy.process);
        pthread_join(broker->thread, NULL);
        broker->serving = false;
        if (child_wait(&broker->proxy.process, NO_DEADLINE) != 0 && !overdue &&
            !broker->failure.code)
            error_set(&broker->failure, ERROR_HOST_ERROR, BROKER_PROGRAM " ended abnormally");
    }
    child_destroy(&broker->proxy.process);
    reaper_stop(&broker->gateway.process);
}

void broker_free(struct broker **broker)
{
    if (!*broker)
        return;
    broker_stop(*broker);
    fd_close(&(*broker)->proxy.control);
    fd_close(&(*broker)->gateway.control);
    buffer_free(&(*broker)->bundle);
    json_release(&(*broker)->plan);
    json_release(&(*broker)->denials);
    free(TAKE(*broker));
}
