#include "vmm/monitor/events.h"

#include <errno.h>
#include <sys/socket.h>

#include "vmm/base/fd.h"
#include "vmm/base/message.h"
#include "vmm/monitor/control.h"

static int watch(int epoll, int fd, uint32_t events, uint64_t tag, struct error *err)
{
    struct epoll_event event = {.events = events, .data.u64 = tag};

    if (epoll_ctl(epoll, EPOLL_CTL_ADD, fd, &event) < 0)
        return fail_errno(err, "cannot watch a descriptor");
    return 0;
}

int events_watch(struct events *events, int fd, enum event_tag tag, struct error *err)
{
    return watch(events->epoll, fd, EPOLLIN, tag, err);
}

int events_open(struct events *events, struct error *err)
{
    *events = (struct events){.epoll = epoll_create1(EPOLL_CLOEXEC), .save_to = -1, .volume = -1};
    if (events->epoll < 0)
        return fail_errno(err, "cannot make an epoll descriptor");
    return events_watch(events, MONITOR_FD_CONTROL, EVENT_CONTROL, err);
}

int events_wait(struct events *events, int timeout, struct error *err)
{
    /* cppcheck-suppress nullPointer ; the signal mask may be left out */
    int count = epoll_pwait(events->epoll, events->ready, EVENTS_MAX, timeout, NULL);

    if (count < 0 && errno != EINTR)
        return fail_errno(err, "cannot wait for events");
    events->count = MAX(count, 0);
    return events->count;
}

static int take_request(struct events *events, struct virtio_vsock *vsock, struct error *err)
{
    SCOPED_MESSAGE_FDS struct message_fds fds = {0};
    struct monitor_request request;
    ssize_t size =
        message_receive(MONITOR_FD_CONTROL, &request, sizeof(request), &fds, MSG_DONTWAIT);

    if (size != sizeof(request) || fds.count != 1)
        return fail(err, ERROR_HOST_ERROR, "the supervisor has gone, or sent a bad message");
    int fd = fd_take(&fds.fds[0]);
    if (request.type == MONITOR_SAVE || request.type == MONITOR_SAVE_DISK) {
        events->save_disk_only = request.type == MONITOR_SAVE_DISK;
        events->save_to = fd;
        return 0;
    }
    if (request.type == MONITOR_VOLUME) {
        events->volume = fd;
        events->volume_size = request.port;
        return 0;
    }
    uint32_t port = virtio_vsock_connect(vsock, fd, request.port);
    return port ? watch(events->epoll, fd, EPOLLIN | EPOLLOUT | EPOLLET, port, err) : 0;
}

int events_feed_vsock(struct events *events, struct virtio_vsock *vsock, struct error *err)
{
    for (int i = 0; i < events->count; i++) {
        uint64_t tag = events->ready[i].data.u64;

        if (tag >= VSOCK_FIRST_HOST_PORT)
            virtio_vsock_notice(vsock, (uint32_t)tag, events->ready[i].events);
        else if (tag == EVENT_CONTROL && take_request(events, vsock, err) < 0)
            return -1;
    }
    return 0;
}
