#include "vmm/supervisor/egress_late.h"

#include <sys/mman.h>
#include <sys/socket.h>
#include <unistd.h>

#include "vmm/base/fd.h"
#include "vmm/base/memory.h"
#include "vmm/base/message.h"
#include "vmm/protocol/protocol.h"
#include "vmm/supervisor/recorder.h"

enum {
    PROXY_CONTROL,
    PROXY_PROCESS,
    GATEWAY_CONTROL,
    GATEWAY_PROCESS,
    BUNDLE,
    HANDED_OVER
};

struct broker *late_egress_request(struct recorder *recorder, json_object *plan, struct error *err)
{
    SCOPED_BROKER struct broker *broker = memory_new(1, sizeof(*broker));
    SCOPED_MESSAGE_FDS struct message_fds fds = {0};

    *broker = (struct broker){.plan = plan, .proxy = {CHILD_NONE, -1}, .gateway = {CHILD_NONE, -1}};
    if (recorder_call(recorder, "egress", NULL, err) < 0)
        return NULL;
    if (message_receive(recorder->saves, &(char){0}, 1, &fds, MSG_DONTWAIT) != 1 ||
        fds.count != HANDED_OVER) {
        error_set(err, ERROR_HOST_ERROR, "the broker was not handed over");
        return NULL;
    }
    broker->proxy.control = fd_take(&fds.fds[PROXY_CONTROL]);
    broker->proxy.process.pidfd = fd_take(&fds.fds[PROXY_PROCESS]);
    broker->gateway.control = fd_take(&fds.fds[GATEWAY_CONTROL]);
    broker->gateway.process.pidfd = fd_take(&fds.fds[GATEWAY_PROCESS]);
    if (buffer_read_fd(&broker->bundle, fds.fds[BUNDLE], "the certificates", FRAME_REQUEST_MAX,
                       err) < 0)
        return NULL;
    return TAKE(broker);
}

int late_egress_serve(struct late_egress *late, int folder, int socket, struct error *err)
{
    if (!late->plan)
        return fail(err, ERROR_INTERNAL, "the recorder has no egress to start");
    /* The gateway's process reads the environment, and so moves this offset. */
    lseek(late->environment, 0, SEEK_SET);
    SCOPED_BROKER struct broker *broker =
        broker_start(json_copy(late->plan), late->environment, folder, socket, err);
    if (!broker)
        return -1;
    SCOPED_FD int bundle = memfd_create("bundle", MFD_CLOEXEC);
    const struct message_fds fds = {{broker->proxy.control, broker->proxy.process.pidfd,
                                     broker->gateway.control, broker->gateway.process.pidfd,
                                     bundle},
                                    HANDED_OVER};
    if (bundle < 0 || fd_write_at(bundle, broker->bundle.data, broker->bundle.size, 0) < 0 ||
        message_send(socket, "", 1, &fds, MSG_DONTWAIT) < 0)
        return fail_errno(err, "cannot hand over the broker");
    /* They are the supervisor's to end now. */
    fd_close(&broker->proxy.process.pidfd);
    fd_close(&broker->gateway.process.pidfd);
    fd_close(&late->environment);
    late->plan = NULL;
    return 0;
}
