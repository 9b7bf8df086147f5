/*
 * The real agent's loop, as the first process of the jail that engine.c makes. It takes its
 * connections from the monitor's control socket. The code that sets up a guest (mounts, cgroups,
 * the clock) is never called, and the jail has no capability with which to do such things.
 */
#include "guest-agent/agent.h"

#include <errno.h>
#include <fcntl.h>
#include <sys/socket.h>
#include <unistd.h>

#include "vmm/base/message.h"
#include "vmm/monitor/control.h"

int __wrap_accept4(int control, void *address, socklen_t *size, int flags);
int succeed(void);

/* As a monitor does, the agent exits when its supervisor closes the control socket. */
int __wrap_accept4(int control, void *address, socklen_t *size, int flags)
{
    struct monitor_request request;
    struct message_fds fds = {0};

    (void)address, (void)size, (void)flags;
    if (message_receive(control, &request, sizeof(request), &fds, 0) <= 0 || fds.count != 1)
        _exit(0);
    if (request.type != MONITOR_SAVE_DISK)
        return fds.fds[0];
    /* There is no disk, so a save is only its last record. */
    (void)!write(fds.fds[0], &(struct save_record){0}, sizeof(struct save_record));
    message_fds_close(&fds);
    errno = EAGAIN;
    return -1;
}

/* The jail has one user. rules.mk puts this in the place of setuid(), chown() and the like. */
int succeed(void)
{
    return 0;
}

int main(void)
{
    struct agent agent;
    struct error err;

    if (getpid() != 1 || fcntl(MONITOR_FD_CONTROL, F_SETFD, FD_CLOEXEC) < 0 ||
        agent_init(&agent, &err) < 0)
        return 1;
    agent.listener = MONITOR_FD_CONTROL;
    agent.terminals = open("/dev/pts", O_PATH | O_CLOEXEC);
    while (agent_step(&agent, &err) == 0)
        continue;
    return 1;
}
