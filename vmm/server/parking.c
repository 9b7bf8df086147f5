#include "vmm/server/parking.h"

#include <sys/epoll.h>

#include "vmm/base/thread.h"

static int events = -1;

static _Noreturn void *parking_main(void *unused)
{
    (void)unused;
    for (struct epoll_event event;;) {
        if (epoll_wait(events, &event, 1, -1) != 1)
            continue;
        const struct parked *parked = event.data.ptr;
        struct error ignored;

        epoll_ctl(events, EPOLL_CTL_DEL, parked->fd, NULL);
        if (thread_start(parked->run, parked->argument, &ignored) < 0)
            parked->run(parked->argument);
    }
}

int parking_begin(struct error *err)
{
    events = epoll_create1(EPOLL_CLOEXEC);
    return events < 0 ? fail_errno(err, "cannot watch the sessions")
                      : thread_start(parking_main, NULL, err);
}

int parking_add(struct parked *parked)
{
    return epoll_ctl(events, EPOLL_CTL_ADD, parked->fd,
                     &(struct epoll_event){EPOLLIN, .data.ptr = parked});
}
