#include "vmm/sandbox/client.h"

#include <errno.h>
#include <poll.h>
#include <signal.h>
#include <stdio.h>
#include <sys/socket.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "vmm/audit/bounds.h"
#include "vmm/audit/payer.h"
#include "vmm/base/fd.h"
#include "vmm/base/identity.h"
#include "vmm/base/json_list.h"
#include "vmm/base/message.h"
#include "vmm/base/spawner.h"
#include "vmm/sandbox/volume_mounts.h"

/* A transfer's initial timeout. The link extends it as data moves. */
#define TRANSFER_TIMEOUT (30 * SECOND)
/* How long a supervisor gets to obey "kill", before it is sent SIGKILL. */
#define KILL_TIMEOUT (60 * SECOND)
/* One that is still building its template does not listen yet. */
#define END_TIMEOUT (1800 * SECOND)
#define END_POLL_INTERVAL (5 * MILLISECOND)
/* About what an operation's two records add to the audit log, besides the request's own text. */
#define RECORDS_SIZE (3 * KIB / 2)

static int connect_by_launcher(int launcher, struct error *err)
{
    int ends[2];

    if (socketpair(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0, ends) < 0)
        return fail_errno(err, "cannot connect to the sandbox");
    SCOPED_FD int ours = ends[0];
    SCOPED_MESSAGE_FDS struct message_fds theirs = {{ends[1]}, 1};
    if (message_send(launcher, "", 1, &theirs, 0) == 0)
        return fd_take(&ours);
    return errno == EPIPE || errno == ECONNRESET ? fail_ended(err)
                                                 : fail_errno(err, "cannot connect to the sandbox");
}

/* The confined server can neither make a Unix socket nor open a pidfd. */
static int ask_spawner(int folder, bool for_pidfd, struct error *err)
{
    struct spawner_call call = SPAWNER_CALL(SPAWNER_CONNECT, {0}, for_pidfd, {{folder}, 1});

    return spawner_call(&call, err) < 0 ? -1 : call.fd;
}

int client_open_peer(int connection)
{
    struct ucred peer = {0};
    socklen_t size = sizeof(peer);

    getsockopt(connection, SOL_SOCKET, SO_PEERCRED, &peer, &size);
    return (int)syscall(SYS_pidfd_open, peer.pid, 0);
}

int client_connect_folder(int folder, struct error *err)
{
    if (spawner_is_attached())
        return ask_spawner(folder, false, err);
    SCOPED_FD int fd = socket(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0);
    const struct sockaddr_un address = store_control_address(folder);

    if (fd >= 0 && connect(fd, &address, sizeof(address)) == 0)
        return fd_take(&fd);
    if (errno == EAGAIN)
        return fail(err, ERROR_OVERLOADED, "the sandbox has too many connections waiting");
    return errno == ECONNREFUSED || errno == ENOENT
               ? fail_ended(err)
               : fail_errno(err, "cannot connect to the sandbox");
}

/* A session's operations are recorded by another process, so their payer is charged an estimate. */
static int pay_for_records(const char *op, json_object *request, struct error *err)
{
    static const char *const recorded[] = {"exec", "file", "cell", "connect", "snapshot", NULL};
    size_t size = 0;

    if (!text_list_has(recorded, op))
        return 0;
    if (audit_payer_admit(err) < 0)
        return -1;
    json_format(request, false, &size);
    audit_payer_charge(RECORDS_SIZE + MIN(size, 2 * BOUNDS_LIST_MAX));
    return 0;
}

int client_dial(const struct sandbox_client *client, struct link *link, const char *op,
                json_object *request, struct error *err)
{
    SCOPED_JSON json_object *taken = request;

    *link = (struct link){.fd = -1};
    if (client->launcher < 0 && pay_for_records(op, taken, err) < 0)
        return -1;
    *link = LINK_OVER(client->launcher >= 0 ? connect_by_launcher(client->launcher, err)
                                            : client_connect_folder(client->folder, err),
                      CONTROL_FRAME_MAX);
    link->cancel = client->cancel;
    if (client->names_caller && taken)
        json_set(taken, "by", identity_describe());
    return link->fd < 0 ? -1 : control_put_request(link, op, TAKE(taken), err);
}

json_object *client_call(const struct sandbox_client *client, const char *op, json_object *request,
                         struct error *err)
{
    SCOPED_LINK struct link link = {.fd = -1};

    return client_dial(client, &link, op, request, err) < 0 ? NULL : control_answer(&link, err);
}

int client_do(const struct sandbox_client *client, const char *op, json_object *request,
              struct error *err)
{
    SCOPED_JSON json_object *answer = client_call(client, op, request, err);

    return answer ? 0 : -1;
}

/* Asks the supervisor to end, and kills it if it has not done so in time. The socket names the
 * process that listens on it. */
static int kill_running(const struct sandbox_entry *entry, const char *reason, json_object *by,
                        struct error *err)
{
    const int64_t timeout = KILL_TIMEOUT + volume_mounts_sync_timeout(entry->spec);
    const int64_t deadline = clock_now() + timeout;
    SCOPED_LINK struct link link = {.fd = -1};
    json_object *request = json_new_object();

    json_set_text(request, "reason", reason);
    json_set(request, "by", json_copy(by));
    if (client_dial(&CLIENT_OF(entry, -1), &link, "kill", request, err) < 0)
        return err->code == ERROR_SESSION_ENDED ? 0 : -1;
    SCOPED_FD int process =
        spawner_is_attached() ? ask_spawner(entry->folder, true, err) : client_open_peer(link.fd);
    /* If it had died and its id had been reused, the connection would have been reset. */
    if (fd_wait(link.fd, POLLRDHUP, clock_now()) == 0)
        return 0;

    link.timeout_left = timeout;
    json_object_put(control_answer(&link, err));
    /* In another PID namespace there is no process to see. */
    if (process >= 0 && fd_wait(process, POLLIN, deadline) < 0)
        syscall(SYS_pidfd_send_signal, process, SIGKILL, NULL, 0);
    return 0;
}

int client_kill(struct sandbox_entry *entry, const char *reason, json_object *by, struct error *err)
{
    const int64_t deadline = clock_now() + END_TIMEOUT;

    /* It may be paused or resumed meanwhile, so repeat until its folder has gone. */
    for (bool asked = false; store_refresh(entry, err) == 0; asked = true) {
        if (store_try_lock_saved(entry))
            return store_discard(entry, reason, by, err);
        if (clock_now() > deadline)
            return fail(err, ERROR_TIMED_OUT, "the sandbox %s has not ended", entry->id);
        if (asked)
            poll(NULL, 0, END_POLL_INTERVAL / MILLISECOND);
        if (kill_running(entry, reason, by, err) < 0)
            return -1;
    }
    return err->code == ERROR_NOT_FOUND ? 0 : -1;
}

int client_send_input(const struct sandbox_client *client, json_object *target, const void *data,
                      size_t size, bool close, struct error *err)
{
    SCOPED_LINK struct link link = {.fd = -1};
    struct frame frame;
    size_t sent = 0;

    json_set_flag(target, "only_close", close && size == 0);
    if (client_dial(client, &link, "input", target, err) < 0 ||
        control_receive(&link, &frame, err) < 0)
        return -1;
    while (sent < size || close) {
        const size_t part = MIN(size - sent, FRAME_DATA_MAX);
        link.timeout_left = GUEST_ANSWER_TIMEOUT;
        link_put(&link, FRAME_STDIN, 0, (const char *)data + sent, part);
        link_put(&link, FRAME_PING, 0, NULL, 0);
        if (control_receive(&link, &frame, err) < 0)
            return err->code != ERROR_TIMED_OUT
                       ? -1
                       : fail(err, ERROR_TIMED_OUT, "the process stopped reading after %zu bytes",
                              sent);
        sent += part;
        close &= part > 0;
    }
    return 0;
}

int client_connect_copy(const void *client, const char *call, const char *path, struct link *link,
                        struct error *err)
{
    json_object *request = json_new_object();
    struct frame frame;

    json_set_text(request, "call", call);
    json_set_text(request, "path", path);
    if (client_dial(client, link, "connect", request, err) < 0 ||
        control_receive(link, &frame, err) < 0)
        return -1;
    link->frame_max = FRAME_DATA_MAX;
    link->timeout_left = TRANSFER_TIMEOUT;
    return 0;
}
