#include "vmm/verify/small_disk.h"

#include <fcntl.h>
#include <sys/mount.h>
#include <sys/vfs.h>

#include "vmm/verify/values.h"

struct tmpfs {
    const char *mount_point;
    const char *options;
};

static int mount_tmpfs(const void *argument, int *fd)
{
    const struct tmpfs *tmpfs = argument;

    *fd = -1;
    return mount("none", tmpfs->mount_point, "tmpfs", MS_NOSUID | MS_NODEV, tmpfs->options);
}

int small_disk_mount(struct private_host *host, const char *mount_point, struct error *err)
{
    SCOPED_JSON json_object *options = new_text("size=%zu,mode=700", (size_t)SMALL_DISK_SIZE);

    return private_host_open(host, 0, mount_tmpfs, &(struct tmpfs){mount_point, json_text(options)},
                             err);
}

int small_disk_fill(const struct private_host *host, const char *mount_point, uint64_t left,
                    struct error *err)
{
    SCOPED_JSON json_object *path =
        new_text("/proc/%d/root%s/filler", host->holder.pid, mount_point);
    SCOPED_FD int fd = open(json_text(path), O_WRONLY | O_CREAT | O_TRUNC | O_CLOEXEC, 0600);
    struct statfs info;

    if (fd < 0 || fstatfs(fd, &info) < 0)
        return fail_errno(err, "cannot open the private tmpfs");
    if (info.f_blocks * (uint64_t)info.f_frsize != SMALL_DISK_SIZE)
        return fail(err, ERROR_HOST_ERROR, "%s is not the private tmpfs, so it is not filled",
                    mount_point);
    if (fallocate(fd, 0, 0, (off_t)(info.f_bavail * (uint64_t)info.f_frsize - left)) < 0)
        return fail_errno(err, "cannot fill the private tmpfs");
    return 0;
}
