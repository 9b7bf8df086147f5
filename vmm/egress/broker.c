#include "vmm/egress/broker.h"

#include <errno.h>
#include <fcntl.h>
#include <poll.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/socket.h>
#include <unistd.h>

#include "vmm/base/fd.h"
#include "vmm/base/memory.h"
#include "vmm/base/message.h"
#include "vmm/base/paths.h"
#include "vmm/base/reaper.h"
#include "vmm/egress/egress_audit.h"
#include "vmm/egress/plan.h"
#include "vmm/egress/trust.h"
#include "vmm/jail/jail.h"

/* These bound what one sandbox adds to the audit log. A request and its CONNECT make up to four
 * events. */
#define EVENTS_PER_REQUEST 4
#define DENIALS_MAX 10000
/* More than Linux lets a program start with. */
#define ENVIRONMENT_MAX (16 * MIB)
/* Fills in a child's plan and its socket, in the places that messages.h gives them. */
static int prepare_child(struct broker_child *child, json_object *plan, struct message_fds *fds,
                         struct error *err)
{
    size_t size;
    const char *text = json_format(plan, false, &size);
    int ends[2];

    *fds = (struct message_fds){{-1, -1, -1, memfd_create("plan", MFD_CLOEXEC), -1},
                                EGRESS_CONTROL_FD + 1};
    if (fds->fds[EGRESS_PLAN_FD] < 0 || fd_write_at(fds->fds[EGRESS_PLAN_FD], text, size, 0) < 0 ||
        socketpair(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0, ends) < 0)
        return fail_errno(err, "cannot start egress");
    child->control = ends[0];
    fds->fds[EGRESS_CONTROL_FD] = ends[1];
    return 0;
}

static int start_proxy(struct broker *broker, struct error *err)
{
    static const char *const libraries[] = {"/lib",       "/lib64",           "/usr/lib",
                                            "/usr/lib64", "/etc/ld.so.cache", NULL};
    SCOPED_MESSAGE_FDS struct message_fds fds = {0};
    char program[PATH_MAX];

    if (paths_shipped(BROKER_PROGRAM, program, err) < 0 ||
        prepare_child(&broker->proxy, broker->plan, &fds, err) < 0)
        return -1;
    const struct jail_spec spec = {.program = program,
                                   .argv = (const char *const[]){BROKER_PROGRAM, NULL},
                                   .fds = fds.fds,
                                   .fd_count = fds.count,
                                   .readable = libraries,
                                   .memory_max = GIB};
    return jail_spawn(&spec, &broker->proxy.process, err);
}

/* Runs in the gateway's process before its exec, so the supervisor's memory never holds these. It
 * may allocate, since a supervisor has only one thread. The text stays, as the environment. */
static int load_environment(const void *file)
{
    static struct buffer text;
    struct error err;

    errno = E2BIG;
    if (buffer_read_fd(&text, *(const int *)file, "the environment", ENVIRONMENT_MAX, &err) < 0)
        return -1;
    for (size_t at = 0; at < text.size; at += strlen(text.data + at) + 1) {
        if (putenv(text.data + at) != 0)
            return -1;
    }
    return 0;
}

/* The gateway is not jailed. It needs the host's files to find secrets and name servers. */
static int start_gateway(struct broker *broker, int environment, int folder, struct error *err)
{
    SCOPED_MESSAGE_FDS struct message_fds fds = {0};
    char program[PATH_MAX];

    if (paths_shipped(GATEWAY_PROGRAM, program, err) < 0 ||
        prepare_child(&broker->gateway, broker->plan, &fds, err) < 0)
        return -1;
    fds.fds[fds.count++] = fcntl(folder, F_DUPFD_CLOEXEC, 0);
    const struct child_spec spec = {.program = program,
                                    .argv = (const char *const[]){GATEWAY_PROGRAM, "serve", NULL},
                                    .fds = fds.fds,
                                    .fd_count = fds.count,
                                    .prepare = load_environment,
                                    .argument = &environment};
    return child_spawn(&spec, &broker->gateway.process, err);
}

static int await_greeting(const struct broker_child *child, const char *name, enum error_code code,
                          int cancel, struct greeting *greeting, struct error *err)
{
    struct pollfd waits[] = {{child->control, POLLIN, 0}, {cancel, POLLIN, 0}};

    if (TEMP_FAILURE_RETRY(poll(waits, ARRAY_LEN(waits), -1)) < 0)
        return fail_errno(err, "cannot wait for %s", name);
    if (waits[1].revents)
        return fail(err, ERROR_INTERRUPTED, "the run was interrupted");
    if (message_receive(child->control, greeting, sizeof(*greeting), NULL, 0) != sizeof(*greeting))
        return fail(err, ERROR_HOST_ERROR, "%s did not start: are its libraries installed?", name);
    greeting->text[sizeof(greeting->text) - 1] = '\0';
    return greeting->failed ? fail(err, code, "%s", greeting->text) : 0;
}

/* The gateway inherits this. A core limit of 1, unlike 0, also stops dumps to a pipe. */
static int forbid_core_dumps(struct error *err)
{
    struct rlimit limit = {0};
    const bool known = getrlimit(RLIMIT_CORE, &limit) == 0;

    limit.rlim_cur = MIN(limit.rlim_max, 1);
    return known && setrlimit(RLIMIT_CORE, &limit) == 0 ? 0
                                                        : fail_errno(err, "cannot stop core dumps");
}

static int start_children(struct broker *broker, int environment, int folder, int cancel,
                          struct error *err)
{
    struct greeting greeting;

    if (forbid_core_dumps(err) < 0 || start_gateway(broker, environment, folder, err) < 0 ||
        trust_gather(broker->plan, err) < 0)
        return -1;
    json_object_object_del(broker->plan, "private");
    if (start_proxy(broker, err) < 0 ||
        await_greeting(&broker->gateway, GATEWAY_PROGRAM, ERROR_EGRESS_UNAVAILABLE, cancel,
                       &greeting, err) < 0 ||
        await_greeting(&broker->proxy, BROKER_PROGRAM, ERROR_HOST_ERROR, cancel, &greeting, err) <
            0)
        return -1;
    buffer_printf(&broker->bundle, "%s", greeting.text);
    trust_append_for_guest(broker->plan, &broker->bundle);
    /* The certificates would be most of an idle supervisor's memory. json-c keeps the text that it
     * made of them, but a copy has none. */
    SCOPED_JSON json_object *whole = broker->plan;
    json_object_object_del(whole, "trust");
    broker->plan = json_copy(whole);
    return 0;
}

struct broker *broker_start(json_object *plan, int environment, int folder, int cancel,
                            struct error *err)
{
    SCOPED_BROKER struct broker *broker = memory_new(1, sizeof(*broker));

    *broker = (struct broker){.plan = plan, .proxy = {CHILD_NONE, -1}, .gateway = {CHILD_NONE, -1}};
    return start_children(broker, environment, folder, cancel, err) < 0 ? NULL : TAKE(broker);
}

int broker_add_connection(struct broker *broker, int connection, int64_t sandbox_end,
                          struct error *err)
{
    const struct connection_message message = {.sandbox_end = sandbox_end};
    SCOPED_MESSAGE_FDS struct message_fds broker_fds = {{connection}, 1};
    int ends[2];

    if (socketpair(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0, ends) < 0)
        return fail_errno(err, "cannot make a channel for the broker");
    SCOPED_MESSAGE_FDS struct message_fds gateway_fds = {{ends[0]}, 1};
    broker_fds.fds[broker_fds.count++] = ends[1];
    if (message_send(broker->gateway.control, &message, sizeof(message), &gateway_fds,
                     MSG_DONTWAIT) == 0)
        (void)!message_send(broker->proxy.control, &message, sizeof(message), &broker_fds,
                            MSG_DONTWAIT);
    return 0;
}

json_object *broker_change_grant(struct broker *broker, int64_t deadline, struct error *err)
{
    const struct connection_message message = {.changes_grant = true};
    const int gateway = broker->gateway.control;
    const int proxy = broker->proxy.control;
    SCOPED_MESSAGE_FDS struct message_fds files = {0};

    if (fd_wait(gateway, POLLOUT, deadline) < 0 ||
        message_send(gateway, &message, sizeof(message), NULL, MSG_DONTWAIT) < 0 ||
        fd_wait(gateway, POLLIN, deadline) < 0 ||
        message_receive(gateway, &(char){0}, 1, &files, 0) != 1 || files.count != 2 ||
        fd_wait(proxy, POLLOUT, deadline) < 0 ||
        message_send(proxy, &message, sizeof(message), &(struct message_fds){{files.fds[0]}, 1},
                     MSG_DONTWAIT) < 0) {
        error_set(err, ERROR_HOST_ERROR, "the new grant did not reach the broker");
        return NULL;
    }
    return plan_read(files.fds[1], err);
}

int broker_receive(struct broker *broker, struct broker_report *report, struct error *err)
{
    struct broker_event event;
    ssize_t size;

    /* If it exited with messages unread, ECONNRESET comes first. Its own events still follow. */
    do
        size = message_receive(broker->proxy.control, &event, sizeof(event), NULL, 0);
    while (size < 0 && errno == ECONNRESET);
    /* An oversized message is consumed, and is the broker's fault. Any other error would repeat. */
    if (size == 0 || (size < 0 && errno != EMSGSIZE))
        return 0;
    *report = (struct broker_report){0};
    broker->events++;
    if (size == sizeof(event) && event.type == BROKER_CHANGED)
        return 1;
    report->details =
        size == sizeof(event) ? egress_audit_describe(broker->plan, &event, &report->event) : NULL;
    if (!report->details)
        return fail(err, ERROR_HOST_ERROR, BROKER_PROGRAM " broke the protocol");
    report->is_denial = event.type == BROKER_DENIED;
    broker->denied += report->is_denial;
    return 1;
}

int broker_check_limits(const struct broker *broker, struct error *err)
{
    const uint64_t requests = (uint64_t)plan_number(broker->plan, "max_requests");

    if (broker->denied >= DENIALS_MAX)
        return fail(err, ERROR_TOO_LARGE, "%d of its requests were denied", DENIALS_MAX);
    if (broker->events > EVENTS_PER_REQUEST * (requests + DENIALS_MAX))
        return fail(err, ERROR_TOO_LARGE, "it opened too many connections (network.max_requests)");
    return 0;
}

void broker_ask_to_stop(const struct broker *broker)
{
    shutdown(broker->proxy.control, SHUT_WR);
}

void broker_free(struct broker **freed)
{
    SCOPED_FREE struct broker *broker = TAKE(*freed);

    if (!broker)
        return;
    child_destroy(&broker->proxy.process);
    reaper_stop(&broker->gateway.process);
    fd_close(&broker->proxy.control);
    fd_close(&broker->gateway.control);
    buffer_free(&broker->bundle);
    json_release(&broker->plan);
}
