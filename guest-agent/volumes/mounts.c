/* Mounts volumes, and freezes them. A frozen file system is whole on the host's disk, with nothing
 * left in its journal, and takes no more writes. */
#include <errno.h>
#include <fcntl.h>
#include <linux/blkpg.h>
#include <stdio.h>
#include <string.h>
#include <sys/ioctl.h>
#include <sys/mount.h>
#include <sys/stat.h>
#include <sys/sysmacros.h>
#include <unistd.h>

#include <linux/fs.h> /* after sys/mount.h, which has some of the same names */

#include "guest-agent/process/account.h"
#include "guest-agent/volumes/volumes.h"
#include "vmm/base/fd.h"
#include "vmm/base/memory.h"
#include "vmm/protocol/tree.h"

#define DISK "/dev/vdc"
#define BLOCK_SIZE_OF_DISK 4096
#define FLAGS (MS_NOSUID | MS_NODEV)
#define OPTIONS "noinit_itable,no_prefetch_block_bitmaps,errors=remount-ro"

/* Where ext4's superblock has these two, as indexes of words in the first block. */
#define MOUNT_TIME ((1024 + 0x2c) / 4)
#define INCOMPATIBLE_FEATURES ((1024 + 0x60) / 4)
#define NEEDS_RECOVERY 0x4

struct first_block {
    _Alignas(BLOCK_SIZE_OF_DISK) uint32_t words[BLOCK_SIZE_OF_DISK / 4];
};

static struct volume {
    char *id; /* NULL until it is mounted */
    bool read_only;
    bool frozen;
    int partition;
    int root;
    /* As it was when a reader mounted it, or a writer froze it. Every writable mount and every thaw
     * changes the superblock, so a guest that was saved can tell whether its caches still hold. */
    struct first_block *known;
} volumes[VOLUMES_MAX];

static int read_first_block(const struct volume *volume, struct first_block *block)
{
    return fd_read_at(volume->partition, block, sizeof(*block), 0);
}

/* Makes the node itself: a command that ran before a snapshot may have changed /dev. */
static int make_node(const char *path, dev_t device)
{
    unlink(path);
    return mknod(path, S_IFBLK | 0600, device);
}

static int add_partition(struct volume *volume, uint64_t size, char path[32], dev_t *device)
{
    const int index = (int)(volume - volumes);
    struct blkpg_partition partition = {
        .start = index * (long long)VOLUME_STRIDE, .length = (long long)size, .pno = index + 1};
    struct blkpg_ioctl_arg add = {BLKPG_ADD_PARTITION, 0, sizeof(partition), &partition};
    SCOPED_FD int disk = open(DISK, O_RDONLY | O_CLOEXEC);
    struct stat info;

    if (disk < 0 || fstat(disk, &info) < 0 || ioctl(disk, BLKPG, &add) < 0)
        return -1;
    snprintf(path, 32, DISK "%d", partition.pno);
    *device = makedev(major(info.st_rdev), minor(info.st_rdev) + (unsigned)partition.pno);
    volume->partition = open(path, O_RDONLY | O_DIRECT | O_CLOEXEC);
    volume->known = aligned_alloc(sizeof(*volume->known), sizeof(*volume->known));
    memory_require(volume->known);
    return volume->partition < 0 ? -1 : read_first_block(volume, volume->known);
}

static int forbid_writes(const char *path)
{
    SCOPED_FD int device = open(path, O_RDONLY | O_CLOEXEC);

    return device < 0 ? -1 : ioctl(device, BLKROSET, &(int){1});
}

/* After a writer's crash, what it had synced may be only in the journal. A reader cannot write to
 * the volume, so it replays the journal into a private overlay. */
static int mount_recovered(const char *id, dev_t origin, uint64_t size, const char *path,
                           int scratch)
{
    SCOPED_FREE char *node = text_format("/dev/mapper/%s", id);
    dev_t overlay;

    if (overlay_make(id, origin, size, scratch, &overlay) < 0 || make_node(node, overlay) < 0 ||
        mount(node, path, "ext4", FLAGS | MS_RDONLY, OPTIONS) < 0)
        return -1;
    return forbid_writes(node);
}

/* A new volume starts empty, and open to every user, since images differ in theirs. An empty one
 * becomes the sandbox's user's, because Git and databases check who owns a folder. */
static int prepare_root(int root, const struct account *user)
{
    const bool is_new = unlinkat(root, "lost+found", AT_REMOVEDIR) == 0;

    if (!tree_is_empty(root))
        return 0;
    return is_new && fchmod(root, 0777) < 0 ? -1 : fchown(root, user->uid, user->gid);
}

static int mount_volume(struct volume *volume, json_object *wanted, const struct account *user,
                        int scratch)
{
    const char *id = json_get_text(wanted, "id");
    const char *path = json_get_text(wanted, "path");
    char node[32];
    int64_t size;
    dev_t device;
    int status;

    errno = EINVAL;
    volume->read_only = json_get_flag(wanted, "read_only");
    if (!id || !path || !json_get_int(wanted, "size", 1, VOLUME_STRIDE, &size) ||
        add_partition(volume, (uint64_t)size, node, &device) < 0 ||
        (volume->read_only && forbid_writes(node) < 0) || account_make_folders(user, path) < 0)
        return -1;
    if (!volume->read_only)
        status = mount(node, path, "ext4", FLAGS, OPTIONS);
    else if (volume->known->words[MOUNT_TIME] == 0) /* it is new, and still has its lost+found */
        status = mount(node, path, "tmpfs", FLAGS | MS_RDONLY, "mode=777");
    else if (volume->known->words[INCOMPATIBLE_FEATURES] & NEEDS_RECOVERY)
        status = mount_recovered(id, device, (uint64_t)size, path, scratch);
    else
        status = mount(node, path, "ext4", FLAGS | MS_RDONLY, OPTIONS);
    if (status < 0 || (volume->root = open(path, O_RDONLY | O_DIRECTORY | O_CLOEXEC)) < 0)
        return -1;
    volume->id = text_copy(id);
    return volume->read_only ? 0 : prepare_root(volume->root, user);
}

static bool is_unchanged(const struct volume *volume)
{
    struct first_block now;

    return (volume->read_only || volume->frozen) && read_first_block(volume, &now) == 0 &&
           !memcmp(&now, volume->known, sizeof(now));
}

static int mount_all(json_object *request, int scratch, struct error *err)
{
    json_object *list = json_get(request, "volumes", json_type_array);
    struct account user;

    if (account_of_request(request, &user, err) < 0)
        return -1;
    for (size_t i = 0; i < MIN(json_length(list), VOLUMES_MAX); i++) {
        json_object *wanted = json_object_array_get_idx(list, i);
        const char *name = json_get_text(wanted, "name");

        if (volumes[i].id && !is_unchanged(&volumes[i]))
            return fail(err, ERROR_EXISTS,
                        "the volume '%s' has changed since this sandbox was saved, so its memory "
                        "is out of date: start from its disk alone, with --disk-only",
                        name);
        if (!volumes[i].id && mount_volume(&volumes[i], wanted, &user, scratch) < 0)
            return fail(
                err, errno == ENOTDIR || errno == EROFS ? ERROR_BAD_PATH : ERROR_GUEST_ERROR,
                "cannot mount the volume '%s' at %.600s: %s", name, json_get_text(wanted, "path"),
                errno == EINVAL || errno == EBADMSG || errno == EUCLEAN
                    ? "its file system is damaged"
                    : strerror(errno));
    }
    return 0;
}

/* EBUSY means that it is frozen already. The fsync() is a flush of the device. */
static int freeze(struct volume *volume)
{
    if (ioctl(volume->root, FIFREEZE, 0) < 0 && errno != EBUSY)
        return -1;
    volume->frozen = true;
    return fsync(volume->partition) < 0 ? -1 : read_first_block(volume, volume->known);
}

static int freeze_all(bool frozen, struct error *err)
{
    int status = 0;

    for (struct volume *volume = volumes; volume < volumes + VOLUMES_MAX; volume++) {
        if (!volume->id || volume->read_only)
            continue;
        if (frozen && freeze(volume) < 0)
            status = fail_errno(err, "the guest cannot write it back");
        if (!frozen && volume->frozen)
            volume->frozen = ioctl(volume->root, FITHAW, 0) < 0 && errno != EINVAL;
    }
    return status;
}

int volumes_serve(struct link *link, const struct frame *frame, int scratch, struct error *err)
{
    SCOPED_JSON json_object *request = frame_json(frame, err);

    if (!request)
        return -1;
    const int status = json_get(request, "volumes", json_type_array)
                           ? mount_all(request, scratch, err)
                           : freeze_all(json_get_flag(request, "frozen"), err);
    if (json_get_flag(request, "quiet"))
        return 0;
    if (status == 0)
        link_put(link, FRAME_DONE, 0, NULL, 0);
    return status;
}

int volumes_root(const char *id)
{
    for (size_t i = 0; id && i < VOLUMES_MAX; i++) {
        if (volumes[i].id && !strcmp(volumes[i].id, id))
            return volumes[i].root;
    }
    return -1;
}
