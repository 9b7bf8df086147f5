/* A device-mapper snapshot on a loop device. See the kernel's device-mapper/snapshot.rst. */
#include <fcntl.h>
#include <inttypes.h>
#include <linux/dm-ioctl.h>
#include <linux/loop.h>
#include <stdio.h>
#include <sys/ioctl.h>
#include <sys/sysmacros.h>
#include <unistd.h>

#include "guest-agent/volumes/volumes.h"
#include "vmm/base/fd.h"

#define SECTOR_SIZE 512
#define CHUNK_SECTORS 8

struct message {
    struct dm_ioctl head;
    struct dm_target_spec target;
    char parameters[64];
};

static struct message message_for(const char *name)
{
    struct message message = {.head = {.version = {DM_VERSION_MAJOR},
                                       .data_size = sizeof(message),
                                       .data_start = offsetof(struct message, target)}};

    snprintf(message.head.name, sizeof(message.head.name), "%s", name);
    return message;
}

/* Writes the path of a new loop device, on a sparse file. */
static int make_loop(int scratch, uint64_t size, char path[32])
{
    SCOPED_FD int file = openat(scratch, ".", O_TMPFILE | O_RDWR | O_CLOEXEC, 0600);
    SCOPED_FD int control = file < 0 ? -1 : open("/dev/loop-control", O_RDWR | O_CLOEXEC);
    const int number = control < 0 ? -1 : ioctl(control, LOOP_CTL_GET_FREE);

    if (number < 0 || ftruncate(file, (off_t)size) < 0)
        return -1;
    snprintf(path, 32, "/dev/loop%d", number);
    SCOPED_FD int loop = open(path, O_RDWR | O_CLOEXEC);
    return loop < 0 ? -1 : ioctl(loop, LOOP_CONFIGURE, &(struct loop_config){.fd = (__u32)file});
}

int overlay_make(const char *name, dev_t origin, uint64_t size, int scratch, dev_t *device)
{
    SCOPED_FD int control = open("/dev/mapper/control", O_RDWR | O_CLOEXEC);
    struct message create = message_for(name);
    struct message load = create;
    struct message resume = create;
    char loop[32];

    if (control < 0 || make_loop(scratch, size, loop) < 0)
        return -1;
    load.head.target_count = 1;
    load.target = (struct dm_target_spec){.length = size / SECTOR_SIZE, .target_type = "snapshot"};
    /* "N": the snapshot need not outlast this boot. */
    snprintf(load.parameters, sizeof(load.parameters), "%u:%u %s N %d", major(origin),
             minor(origin), loop, CHUNK_SECTORS);
    if (ioctl(control, DM_DEV_CREATE, &create) < 0 || ioctl(control, DM_TABLE_LOAD, &load) < 0 ||
        ioctl(control, DM_DEV_SUSPEND, &resume) < 0)
        return -1;
    *device = create.head.dev;
    return 0;
}
