#include "vmm/base/spawner.h"

#include <errno.h>
#include <poll.h>
#include <string.h>
#include <sys/socket.h>
#include <unistd.h>

#include "vmm/base/fd.h"

#define RECEIVE_TRIES_MAX 500
#define RECEIVE_PAUSE_MS 10

static int attached = -1;

void spawner_attach(int socket)
{
    attached = socket;
}

bool spawner_is_attached(void)
{
    return attached >= 0;
}

/* Returns the socket on which the reply will come, or -1 with errno. */
static int send_request(int socket, const struct spawner_call *call)
{
    struct spawner_request request = {.op = call->op, .number = call->number};
    int ends[2];

    errno = ENAMETOOLONG;
    for (size_t i = 0; i < ARRAY_LEN(call->texts); i++) {
        if (call->texts[i] && !memccpy(request.texts[i], call->texts[i], '\0', PATH_MAX))
            return -1;
    }
    if (socketpair(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0, ends) < 0)
        return -1;
    SCOPED_FD int ours = ends[0];
    SCOPED_FD int theirs = ends[1];
    struct message_fds fds = {{theirs}, 1};
    for (size_t i = 0; i < call->fds.count; i++)
        fds.fds[fds.count++] = call->fds.fds[i];
    return message_send(socket, &request, sizeof(request), &fds, 0) < 0 ? -1 : fd_take(&ours);
}

static int receive_reply(int socket, struct spawner_call *call)
{
    struct pollfd waits[] = {{socket, POLLIN, 0}, {call->cancel ? *call->cancel : -1, POLLIN, 0}};
    struct message_fds fds;
    ssize_t size;

    /* The spawner takes the end of the socket as the sign to stop, and still replies. */
    if (call->cancel && TEMP_FAILURE_RETRY(poll(waits, ARRAY_LEN(waits), -1)) > 0 &&
        waits[1].revents)
        shutdown(socket, SHUT_WR);
    /* With no descriptor to spare, a child's pidfd would be lost, and the child never reaped. A
     * peek leaves the reply there for another try. */
    for (int tries = 1;; tries++) {
        size = message_receive(socket, &call->reply, sizeof(call->reply), &fds, MSG_PEEK);
        if (size >= 0 || errno != EMSGSIZE || tries == RECEIVE_TRIES_MAX)
            break;
        poll(NULL, 0, RECEIVE_PAUSE_MS);
    }
    if (size == 0)
        errno = ECONNRESET;
    call->fd = fds.count > 0 ? fds.fds[0] : -1;
    return size > 0 ? 0 : -1;
}

int spawner_call_over(int socket, struct spawner_call *call, struct error *err)
{
    SCOPED_FD int reply = send_request(socket, call);

    if (reply < 0 || receive_reply(reply, call) < 0)
        return fail_errno(err, "cannot reach the server's spawner");
    if (!call->reply.error.code)
        return 0;
    *err = call->reply.error;
    errno = call->reply.error_number;
    return -1;
}

int spawner_call(struct spawner_call *call, struct error *err)
{
    return spawner_call_over(attached, call, err);
}

int spawner_start_child(struct spawner_call *call, struct child *child, struct error *err)
{
    const int status = spawner_call(call, err);

    *child = (struct child){.pid = call->reply.pid, .pidfd = fd_take(&call->fd)};
    /* A child that could not execute its program is ours to reap too. */
    if (status < 0)
        child_destroy(child);
    return status;
}
