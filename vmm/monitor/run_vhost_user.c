#include <errno.h>
#include <sys/socket.h>

#include "virtio/vhost_user.h"
#include "vmm/base/fd.h"
#include "vmm/base/message.h"
#include "vmm/monitor/disks.h"
#include "vmm/monitor/dump.h"
#include "vmm/monitor/events.h"
#include "vmm/monitor/modes.h"
#include "vmm/monitor/report.h"

/* The most by which QEMU's machines push memory up, to leave a hole for devices. */
#define ADDRESS_HOLE (4 * GIB)
/* Enough reads to empty the console socket of a QEMU that has gone. */
#define CONSOLE_READS_MAX 1024

extern const struct seccomp_filter seccomp_monitor_vhost_user;

/* Returns false once QEMU has closed it. */
static bool read_console(void)
{
    char bytes[4096];

    for (int i = 0; i < CONSOLE_READS_MAX; i++) {
        ssize_t size =
            message_receive(MONITOR_FD_CONSOLE, bytes, sizeof(bytes), NULL, MSG_DONTWAIT);
        if (size <= 0)
            return size < 0 && errno == EAGAIN;
        report_console(bytes, (size_t)size);
    }
    return true;
}

static int serve_once(struct vhost_user vhosts[DEVICE_COUNT], struct virtio_vsock *vsock,
                      struct virtio_volumes *volumes, struct events *events, struct error *err)
{
    int count = events_wait(events, -1, err);

    for (int i = 0; i < count; i++) {
        const uint64_t tag = events->ready[i].data.u64;
        int alive = 1;

        if (tag == EVENT_CONSOLE)
            alive = read_console();
        if (tag >= EVENT_VHOST_USER && tag < EVENT_VHOST_USER + DEVICE_COUNT)
            alive = vhost_user_serve(&vhosts[tag - EVENT_VHOST_USER], err);
        if (alive < 0)
            return -1;
        if (!alive) {
            read_console();
            report_stopped();
        }
    }
    if (count < 0 || events_feed_vsock(events, vsock, err) < 0 ||
        disks_take_volume(events, volumes, err) < 0)
        return -1;
    for (int i = 0; i < DEVICE_COUNT; i++) {
        if (vhost_user_run(&vhosts[i], err) < 0)
            return -1;
    }
    return 0;
}

/* The guest runs on, but its disk cannot change, since no request is served meanwhile. */
static int save_disk(struct virtio_block *disk, struct events *events, struct error *err)
{
    SCOPED_FD int stream = fd_take(&events->save_to);

    return dump_end(disk, stream, dump_disk(disk, stream) == 0, err);
}

int monitor_run_vhost_user(const struct monitor_config *config, struct events *events,
                           struct error *err)
{
    static struct virtio_block root;
    static struct virtio_block scratch;
    static struct virtio_vsock vsock;
    static struct virtio_volumes volumes;
    static struct vhost_user vhosts[DEVICE_COUNT];
    struct vhost_user *first = &vhosts[DEVICE_ROOT];

    if (disks_init(config, &root, &scratch, err) < 0 || virtio_vsock_init(&vsock, err) < 0 ||
        virtio_volumes_init(&volumes, 0, err) < 0 ||
        vhost_user_init(first, &root.device, MONITOR_FD_VHOST_USER + DEVICE_ROOT,
                        config->memory + ADDRESS_HOLE, events->epoll, EVENT_KICK, err) < 0)
        return -1;
    vhost_user_init_like(&vhosts[DEVICE_SCRATCH], first, &scratch.device,
                         MONITOR_FD_VHOST_USER + DEVICE_SCRATCH);
    vhost_user_init_like(&vhosts[DEVICE_VSOCK], first, &vsock.device,
                         MONITOR_FD_VHOST_USER + DEVICE_VSOCK);
    vhost_user_init_like(&vhosts[DEVICE_VOLUMES], first, &volumes.block.device,
                         MONITOR_FD_VHOST_USER + DEVICE_VOLUMES);
    for (unsigned i = 0; i < DEVICE_COUNT; i++) {
        if (events_watch(events, vhosts[i].socket, EVENT_VHOST_USER + i, err) < 0)
            return -1;
    }
    if (events_watch(events, MONITOR_FD_CONSOLE, EVENT_CONSOLE, err) < 0 ||
        report_jailed(&seccomp_monitor_vhost_user, err) < 0)
        return -1;
    while (serve_once(vhosts, &vsock, &volumes, events, err) == 0) {
        if (events->save_to >= 0 && save_disk(&scratch, events, err) < 0)
            break;
    }
    return -1;
}
