/*
 * Kernel modules. They arrive in the initramfs and stay in the guest's memory, so they always match
 * the running kernel, even in a snapshot from an earlier release. When a program needs one, the
 * kernel runs the agent as its modprobe, so the image needs none.
 */
#include <errno.h>
#include <fcntl.h>
#include <fnmatch.h>
#include <linux/module.h>
#include <stdio.h>
#include <string.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <sys/sysmacros.h>
#include <unistd.h>

#include "guest-agent/boot/boot.h"
#include "vmm/base/buffer.h"
#include "vmm/base/fd.h"

#define LOOP_MAJOR 7
#define LOOP_DEVICES 8
#define MISC_MAJOR 10

/* Opening one of these loads its driver. The numbers are from the kernel's devices.txt. Group 0
 * gets no more than others do, since a user with no account is in it. */
static const struct {
    const char *folder;
    const char *path;
    mode_t mode;
    unsigned minor;
} misc_devices[] = {
    {NULL, "/dev/fuse", 0666, 229},
    {NULL, "/dev/loop-control", 0600, 237},
    {"/dev/mapper", "/dev/mapper/control", 0600, 236},
    {"/dev/net", "/dev/net/tun", 0666, 200},
};

int modules_make_devices(struct error *err)
{
    for (size_t i = 0; i < ARRAY_LEN(misc_devices); i++) {
        if ((misc_devices[i].folder && mkdir(misc_devices[i].folder, 0755) < 0) ||
            mknod(misc_devices[i].path, S_IFCHR | misc_devices[i].mode,
                  makedev(MISC_MAJOR, misc_devices[i].minor)) < 0)
            return fail_errno(err, "cannot make %s", misc_devices[i].path);
    }
    for (unsigned i = 0; i < LOOP_DEVICES; i++) {
        char path[16];
        snprintf(path, sizeof(path), "/dev/loop%u", i);
        if (mknod(path, S_IFBLK | 0600, makedev(LOOP_MAJOR, i)) < 0)
            return fail_errno(err, "cannot make %s", path);
    }
    return 0;
}

/* `files` is separated by spaces, with each module after those that it depends on. */
static int load_files(int folder, char *files, struct error *err)
{
    for (const char *file; (file = strsep(&files, " "));) {
        SCOPED_FD int fd = openat(folder, file, O_RDONLY | O_CLOEXEC);
        if (fd < 0 ||
            (syscall(SYS_finit_module, fd, "", MODULE_INIT_COMPRESSED_FILE) < 0 && errno != EEXIST))
            return fail_errno(err, "cannot load the kernel module %s", file);
    }
    return 0;
}

int modules_load(const char *name, struct error *err)
{
    SCOPED_FD int folder = open(GUEST_MODULES, O_PATH | O_DIRECTORY | O_CLOEXEC);
    SCOPED_FD int fd = openat(folder, "modules.index", O_RDONLY | O_CLOEXEC);
    SCOPED_BUFFER struct buffer index = {0};
    int found = 0;

    if (fd < 0)
        return fail_errno(err, "cannot load the kernel module %s: " GUEST_MODULES, name);
    if (buffer_read_fd(&index, fd, "the index of modules", MIB, err) < 0)
        return -1;
    /* Each line is a glob and its files. images/kernel/build writes them. */
    for (char *rest = index.data, *line; (line = strsep(&rest, "\n"));) {
        const char *pattern = strsep(&line, " ");
        if (!line || fnmatch(pattern, name, 0) != 0)
            continue;
        if (load_files(folder, line, err) < 0)
            return -1;
        found++;
    }
    return found;
}
