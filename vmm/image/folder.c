#include "vmm/image/folder.h"

#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <linux/openat2.h>
#include <search.h>
#include <stdio.h>
#include <string.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <sys/xattr.h>
#include <unistd.h>

#include "vmm/base/fd.h"
#include "vmm/base/memory.h"
#include "vmm/base/pax.h"

#define CHUNK (256 * KIB)
#define READING (O_RDONLY | O_CLOEXEC | O_NOCTTY | O_NONBLOCK)

static int open_beneath(int folder, const char *path, int flags, unsigned resolve)
{
    struct open_how how = {.flags = (unsigned)flags, .resolve = RESOLVE_BENEATH | resolve};
    int fd;
    int tries = 0;

    /* A rename or a mount anywhere on the host makes the kernel give up on a path through "..". */
    do
        fd = (int)syscall(SYS_openat2, folder, path, &how, sizeof(how));
    while (fd < 0 && errno == EAGAIN && ++tries < 100);
    return fd;
}

int folder_open(int folder, const char *name, int *fd, struct error *err)
{
    /* O_PATH first, since merely opening a device can do things. */
    SCOPED_FD int found = open_beneath(folder, name, O_PATH | O_CLOEXEC, RESOLVE_NO_MAGICLINKS);
    struct stat info;

    *fd = -1;
    if (found < 0 && (errno == ENOENT || errno == ENOTDIR || errno == EXDEV || errno == ELOOP))
        return 0;
    if (found < 0 || fstat(found, &info) < 0 ||
        (S_ISREG(info.st_mode) && (*fd = open(fd_path(found).text, READING)) < 0))
        return fail_errno(err, "cannot open %s", name);
    return 0;
}

/* The first name of a file that has several. */
struct linked {
    uint64_t identity[2];
    char path[];
};

struct packer {
    int root;
    int socket;
    struct meter *meter;
    void (*notice)(const char *message);
    struct buffer pending; /* not yet sent */
    uint64_t sent;
    bool reader_gone;
    void *links; /* a tsearch() tree of struct linked */
    uid_t user;
    gid_t group;
    char path[PATH_MAX];
    char target[PATH_MAX];
    char names[XATTR_LIST_MAX];
    char chunk[XATTR_SIZE_MAX];
};

static int flush(struct packer *packer, size_t threshold, struct error *err)
{
    struct buffer *pending = &packer->pending;

    if (pending->size < threshold)
        return 0;
    for (size_t done = 0; done < pending->size;) {
        ssize_t count = TEMP_FAILURE_RETRY(
            send(packer->socket, pending->data + done, pending->size - done, MSG_NOSIGNAL));

        if (count < 0) {
            packer->reader_gone = errno == EPIPE || errno == ECONNRESET;
            return fail_errno(err, "cannot talk to the converter");
        }
        done += (size_t)count;
    }
    packer->sent += pending->size;
    pending->size = 0;
    meter_show(packer->meter, packer->sent, 0);
    return 0;
}

static int by_identity(const void *first, const void *second)
{
    return memcmp(first, second, sizeof(((struct linked *)NULL)->identity));
}

/* Sets the entry's hard link if the file has been seen before. */
static void find_link(struct packer *packer, struct pax_entry *entry)
{
    struct linked *link = memory_new(1, sizeof(*link) + strlen(packer->path) + 1);

    *link = (struct linked){{entry->info.st_dev, entry->info.st_ino}};
    stpcpy(link->path, packer->path);
    struct linked **first = tsearch(link, &packer->links, by_identity);
    memory_require(first);
    if (*first == link)
        return;
    free(link);
    entry->hard_link = (*first)->path;
}

static int read_attributes(struct packer *packer, int file, struct buffer *records,
                           struct error *err)
{
    struct fd_path path = fd_path(file);
    ssize_t total = listxattr(path.text, packer->names, sizeof(packer->names));

    if (total < 0 && errno != ENOTSUP)
        return fail_errno(err, "cannot list the attributes of %s", packer->path);
    for (ssize_t at = 0; at < total; at += (ssize_t)strlen(packer->names + at) + 1) {
        const char *name = packer->names + at;

        /* That label is the host's, and means nothing in a guest. */
        if (strcmp(name, "security.selinux") == 0)
            continue;
        ssize_t size = getxattr(path.text, name, packer->chunk, XATTR_SIZE_MAX);
        if (size < 0)
            return fail_errno(err, "cannot read %s of %s", name, packer->path);
        if (pax_add_attribute(records, name, packer->chunk, (size_t)size, err) < 0)
            return -1;
    }
    return 0;
}

static int drain(void *packer, struct error *err)
{
    return flush(packer, CHUNK, err);
}

static int pack_file(struct packer *packer, int file, const struct pax_entry *entry,
                     struct error *err)
{
    SCOPED_FD int fd = open(fd_path(file).text, READING);

    if (fd < 0)
        return fail_errno(err, "cannot read %s", packer->path);
    return pax_add_file(&packer->pending, entry, fd, drain, packer, err);
}

/* Packs the file at packer->path. Returns 1 if it is a folder. */
static int pack_entry(struct packer *packer, struct error *err)
{
    SCOPED_FD int file = open_beneath(packer->root, packer->path, O_PATH | O_NOFOLLOW | O_CLOEXEC,
                                      RESOLVE_NO_SYMLINKS);
    SCOPED_BUFFER struct buffer attributes = {0};
    struct pax_entry entry = {.path = packer->path, .attributes = &attributes};
    struct stat *info = &entry.info;

    if (file < 0 || fstat(file, info) < 0)
        return fail_errno(err, "cannot read %s", packer->path);
    if (S_ISSOCK(info->st_mode))
        return 0;
    info->st_uid = info->st_uid == packer->user ? 0 : info->st_uid;
    info->st_gid = info->st_gid == packer->group ? 0 : info->st_gid;
    if (S_ISLNK(info->st_mode)) {
        ssize_t length = readlinkat(file, "", packer->target, sizeof(packer->target) - 1);

        if (length < 0)
            return fail_errno(err, "cannot read %s", packer->path);
        packer->target[length] = '\0';
        entry.target = packer->target;
    }
    if (!S_ISDIR(info->st_mode) && info->st_nlink > 1)
        find_link(packer, &entry);
    if (read_attributes(packer, file, &attributes, err) < 0 || drain(packer, err) < 0)
        return -1;
    if (S_ISREG(info->st_mode) && !entry.hard_link && info->st_size > 0)
        return pack_file(packer, file, &entry, err);
    pax_add_entry(&packer->pending, &entry);
    return S_ISDIR(info->st_mode);
}

static void note_mount_point(struct packer *packer)
{
    struct error note;

    error_set(&note, ERROR_NONE, "%s is a mount point, and is empty in the image", packer->path);
    meter_clear(packer->meter);
    if (packer->notice)
        packer->notice(note.message);
}

/* Reads all the names in the folder at packer->path, as consecutive strings. No descriptor stays
 * open during recursion, so a deep tree cannot exhaust them. */
static int list_folder(struct packer *packer, struct buffer *names, struct error *err)
{
    const char *path = *packer->path ? packer->path : ".";
    int fd = open_beneath(packer->root, path, READING | O_DIRECTORY,
                          RESOLVE_NO_SYMLINKS | RESOLVE_NO_XDEV);
    DIR *listing = fd < 0 ? NULL : fdopendir(fd);

    if (fd < 0 && errno == EXDEV) {
        note_mount_point(packer);
        return 0;
    }
    if (!listing) {
        fd_close(&fd);
        return fail_errno(err, "cannot list %s", path);
    }
    /* cppcheck-suppress readdirCalled ; the stream is not shared */
    for (const struct dirent *entry; (errno = 0, entry = readdir(listing));) {
        if (strcmp(entry->d_name, ".") != 0 && strcmp(entry->d_name, "..") != 0)
            buffer_append(names, entry->d_name, strlen(entry->d_name) + 1);
    }
    const int status = errno ? fail_errno(err, "cannot list %s", path) : 0;
    closedir(listing);
    return status;
}

static int pack_folder(struct packer *packer, struct error *err)
{
    SCOPED_BUFFER struct buffer names = {0};
    size_t length = strlen(packer->path);
    size_t room = sizeof(packer->path) - length;
    int status = list_folder(packer, &names, err);

    for (size_t at = 0; status == 0 && at < names.size; at += strlen(names.data + at) + 1) {
        if (snprintf(packer->path + length, room, "%s%s", length ? "/" : "", names.data + at) >=
            (int)room)
            return fail(err, ERROR_TOO_LARGE, "a path is longer than 4095 bytes: %s", packer->path);
        status = pack_entry(packer, err);
        if (status > 0)
            status = pack_folder(packer, err);
    }
    return status;
}

int folder_pack(int folder, int socket, struct meter *meter, void (*notice)(const char *message),
                struct error *err)
{
    SCOPED_FREE struct packer *packer = memory_new(1, sizeof(*packer));

    packer->root = folder;
    packer->socket = socket;
    packer->meter = meter;
    packer->notice = notice;
    packer->user = geteuid();
    packer->group = packer->user ? getegid() : 0;

    int status = pack_folder(packer, err);
    if (status == 0) {
        pax_end(&packer->pending);
        status = flush(packer, 0, err);
    }
    buffer_free(&packer->pending);
    tdestroy(packer->links, free);
    return packer->reader_gone ? 0 : status;
}
