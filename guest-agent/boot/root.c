/*
 * The root file system, an overlay. From the top: the sandbox's changes, on the scratch disk; the
 * agent's few files and mount points, in memory; and the image's layers.
 */
#include <errno.h>
#include <fcntl.h>
#include <stdbool.h>
#include <stdio.h>
#include <string.h>
#include <sys/mount.h>
#include <sys/stat.h>
#include <sys/utsname.h>
#include <unistd.h>

#include "guest-agent/boot/boot.h"
#include "vmm/base/fd.h"
#include "vmm/base/memory.h"
#include "vmm/protocol/relay.h"

#define RESTRICTED (MS_NOSUID | MS_NODEV | MS_NOEXEC)

struct mount_point {
    const char *source;
    const char *target;
    const char *type;
    unsigned long flags;
    const char *options;
};

static const struct mount_point layers[] = {
    {"devtmpfs", "/dev", "devtmpfs", 0, NULL},
    /* Nothing here outlives the VM, and background work would be redone by every clone. */
    {"/dev/vdb", "/scratch", "ext4", 0,
     "nobarrier,noinit_itable,no_prefetch_block_bitmaps,noauto_da_alloc"},
    {"tmpfs", "/supplied", "tmpfs", 0, "mode=755"},
};

/* redirect_dir lets the image's folders be renamed, xino gives all files one st_dev, and volatile
 * makes fsync free. With index or metacopy, the upper folder would not hold every change. */
#define OVERLAY_OPTIONS                                                                            \
    "lowerdir=/supplied:%s,upperdir=/scratch/upper,workdir=/scratch/work,"                         \
    "redirect_dir=on,xino=on,index=off,metacopy=off,volatile"
#define MERGED "/merged"

static const struct mount_point system_mounts[] = {
    {"proc", "/proc", "proc", RESTRICTED, NULL},
    {"sysfs", "/sys", "sysfs", RESTRICTED, NULL},
    {"binfmt_misc", "/proc/sys/fs/binfmt_misc", "binfmt_misc", RESTRICTED, NULL},
    {"securityfs", "/sys/kernel/security", "securityfs", RESTRICTED, NULL},
    {"cgroup", "/sys/fs/cgroup", "cgroup2", RESTRICTED, NULL},
    {"devtmpfs", "/dev", "devtmpfs", MS_NOSUID, NULL},
    {"devpts", "/dev/pts", "devpts", MS_NOSUID | MS_NOEXEC, "gid=5,mode=620,ptmxmode=666"},
    {"shm", "/dev/shm", "tmpfs", MS_NOSUID | MS_NODEV, "mode=1777"},
    {"mqueue", "/dev/mqueue", "mqueue", RESTRICTED, NULL},
};

static const struct {
    const char *path;
    const char *text;
} supplied_files[] = {
    {"etc/hostname", GUEST_HOSTNAME "\n"},
    {"etc/hosts", "127.0.0.1\tlocalhost\n"
                  "::1\tlocalhost ip6-localhost ip6-loopback\n"
                  "127.0.1.1\t" GUEST_HOSTNAME "\n"},
    /* With no grant nothing listens there, so a look-up fails at once. */
    {"etc/resolv.conf", "nameserver " RELAY_ADDRESS "\n"},
};

static const struct {
    const char *path;
    const char *target;
} device_links[] = {
    {"/dev/fd", "/proc/self/fd"},
    {"/dev/stdin", "/proc/self/fd/0"},
    {"/dev/stdout", "/proc/self/fd/1"},
    {"/dev/stderr", "/proc/self/fd/2"},
};

/* Where the image's own modprobe looks, relative to the root. NULL if nothing is supplied there. */
static char *modules_link;
static bool supplies_etc;

bool boot_supplies_folder(const char *path)
{
    return supplies_etc && !strcmp(path, "etc");
}

bool boot_supplies(const char *path)
{
    if (modules_link && !strcmp(path, modules_link))
        return true;
    for (size_t i = 0; i < ARRAY_LEN(supplied_files); i++) {
        if (!strcmp(path, supplied_files[i].path))
            return true;
    }
    return false;
}

static int mount_all(const struct mount_point *points, size_t count, struct error *err)
{
    for (const struct mount_point *point = points; point < points + count; point++) {
        mkdir(point->target, 0755);
        if (mount(point->source, point->target, point->type, point->flags, point->options) < 0)
            return fail_errno(err, "cannot mount %s (%s)", point->source, point->type);
    }
    return 0;
}

/* The top layer that has a folder decides its mode and owner, so it takes the image's. */
static int make_folder_like(const char *path, const char *original)
{
    struct stat info;

    if (lstat(original, &info) < 0 || !S_ISDIR(info.st_mode))
        return mkdir(path, 0755);
    if (mkdir(path, 0700) < 0 || chown(path, info.st_uid, info.st_gid) < 0)
        return -1;
    return chmod(path, info.st_mode & ALLPERMS);
}

static bool image_lacks(const char *path)
{
    struct stat info;

    return lstat(path, &info) < 0 && errno == ENOENT;
}

static bool image_has_folder(const char *path)
{
    struct stat info;

    return lstat(path, &info) == 0 && S_ISDIR(info.st_mode);
}

/* Links /lib/modules/RELEASE to the modules. As with /etc, no folder of ours may hide a link. */
static int supply_modules_link(void)
{
    const bool is_merged = !image_has_folder("/image/lib");
    const char *lib = is_merged ? "usr/lib" : "lib";
    SCOPED_FREE char *original = text_format("/image/%s", lib);
    SCOPED_FREE char *modules = text_format("%s/modules", original);
    const char *folder = modules + strlen("/image/");
    struct utsname kernel;

    if ((is_merged && !image_has_folder("/image/usr")) || !image_has_folder(original) ||
        !(image_lacks(modules) || image_has_folder(modules)))
        return 0;
    if (uname(&kernel) < 0 || (is_merged && make_folder_like("usr", "/image/usr") < 0) ||
        make_folder_like(lib, original) < 0 || make_folder_like(folder, modules) < 0)
        return -1;
    modules_link = text_format("%s/%s", folder, kernel.release);
    return symlink(GUEST_MODULES, modules_link);
}

static int supply_files(void)
{
    struct stat etc;

    /* A folder of ours would hide whatever a link in its place leads to. */
    if (lstat("/image/etc", &etc) == 0 && !S_ISDIR(etc.st_mode))
        return 0;
    supplies_etc = image_lacks("/image/etc");
    if (make_folder_like("etc", "/image/etc") < 0)
        return -1;
    for (size_t i = 0; i < ARRAY_LEN(supplied_files); i++) {
        const char *text = supplied_files[i].text;
        SCOPED_FD int fd = open(supplied_files[i].path, O_WRONLY | O_CREAT | O_CLOEXEC, 0644);
        if (fd < 0 || fd_write_all(fd, text, strlen(text)) < 0)
            return -1;
    }
    return image_lacks("/image/etc/mtab") ? symlink("/proc/mounts", "etc/mtab") : 0;
}

static int prepare_layers(bool *is_new, struct error *err)
{
    if (chdir("/supplied") < 0 || mkdir("proc", 0555) < 0 || mkdir("sys", 0555) < 0 ||
        mkdir("dev", 0755) < 0 || (image_lacks("/image/tmp") && mkdir("tmp", 01777) < 0) ||
        supply_files() < 0 || supply_modules_link() < 0)
        return fail_errno(err, "cannot supply the system's files");
    /* The root is always 0755: an image made from a private folder must still let its users in. */
    *is_new = mkdir("/scratch/upper", 0755) == 0;
    if ((!*is_new && errno != EEXIST) || (mkdir("/scratch/work", 0700) < 0 && errno != EEXIST))
        return fail_errno(err, "cannot prepare the scratch disk");
    /* A snapshot's disk has this mark of a volatile overlay, which says that it may not have been
     * written back. It was, before it was saved. */
    unlink("/scratch/work/work/incompat/volatile/dirty");
    rmdir("/scratch/work/work/incompat/volatile");
    return 0;
}

static int mount_overlay(bool *is_new, struct error *err)
{
    SCOPED_FREE char *image_layers = image_mount(err);

    if (!image_layers || prepare_layers(is_new, err) < 0)
        return -1;
    SCOPED_FREE char *options = text_format(OVERLAY_OPTIONS, image_layers);
    return mount_all(&(struct mount_point){"overlay", MERGED, "overlay", 0, options}, 1, err);
}

/* After a plain chroot, the kernel would refuse to make user namespaces. */
static int switch_root(struct error *err)
{
    unlink("/init");
    if (chdir(MERGED) < 0 || mount(".", "/", NULL, MS_MOVE, NULL) < 0 || chroot(".") < 0 ||
        chdir("/") < 0)
        return fail_errno(err, "cannot switch to the root file system");
    return 0;
}

/* `modules` is their folder in the initramfs, as a mount that is not attached yet. */
static int populate_dev(int modules, struct error *err)
{
    struct mount_attr read_only = {.attr_set = MOUNT_ATTR_RDONLY};

    for (size_t i = 0; i < ARRAY_LEN(device_links); i++) {
        if (symlink(device_links[i].target, device_links[i].path) < 0)
            return fail_errno(err, "cannot make %s", device_links[i].path);
    }
    if (mount_setattr(modules, "", AT_EMPTY_PATH, &read_only, sizeof(read_only)) < 0 ||
        mkdir(GUEST_MODULES, 0755) < 0 ||
        move_mount(modules, "", AT_FDCWD, GUEST_MODULES, MOVE_MOUNT_F_EMPTY_PATH) < 0)
        return fail_errno(err, "cannot mount the kernel's modules");
    return modules_make_devices(err);
}

int boot_mount_root(struct error *err)
{
    bool is_new = false;

    umask(0);
    if (mount_all(layers, ARRAY_LEN(layers), err) < 0 || mount_overlay(&is_new, err) < 0)
        return -1;
    SCOPED_FD int upper = open("/scratch/upper", O_RDONLY | O_DIRECTORY | O_CLOEXEC);
    if (upper < 0)
        return fail_errno(err, "cannot open the writable layer");
    SCOPED_FD int scratch = open("/scratch", O_PATH | O_CLOEXEC);
    SCOPED_FD int modules = open_tree(AT_FDCWD, "/modules", OPEN_TREE_CLONE | OPEN_TREE_CLOEXEC);
    if (switch_root(err) < 0 || mount_all(system_mounts, ARRAY_LEN(system_mounts), err) < 0 ||
        populate_dev(modules, err) < 0 || var_lib_mount(scratch, is_new, err) < 0)
        return -1;
    /* As systemd leaves it, and as container engines expect. */
    if (mount(NULL, "/", NULL, MS_REC | MS_SHARED, NULL) < 0)
        return fail_errno(err, "cannot share the mounts");
    umask(022);
    return fd_take(&upper);
}
