#include "vmm/engine/template.h"

#include <dirent.h>
#include <fcntl.h>
#include <stdio.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <sys/vfs.h>
#include <time.h>
#include <unistd.h>

#include "vmm/base/fd.h"
#include "vmm/base/paths.h"
#include "vmm/base/room.h"
#include "vmm/base/sha256.h"
#include "vmm/engine/arch.h"
#include "vmm/engine/check_stamp.h"
#include "vmm/engine/kvm_host.h"
#include "vmm/engine/scratch.h"
#include "vmm/engine/snapshot_base.h"
#include "vmm/engine/template_lock.h"
#include "vmm/monitor/control.h"

#define NAME_SIZE 128
/* Using a template updates its mtime, for LRU eviction, at most this often. That spares most starts
 * a write. */
#define TOUCH_SECONDS 600

static int hash_shipped(struct sha256 *hash, const char *name, struct error *err)
{
    char path[PATH_MAX];
    struct stat info;

    if (paths_shipped(name, path, err) < 0)
        return -1;
    if (stat(path, &info) < 0)
        return fail_errno(err, "cannot read %s", path);
    const int64_t identity[] = {(int64_t)info.st_ino, info.st_size, info.st_mtim.tv_sec,
                                info.st_mtim.tv_nsec};
    sha256_add(hash, identity, sizeof(identity));
    return 0;
}

static int name_template(const struct vm_spec *spec, char name[NAME_SIZE], struct error *err)
{
    static const char *const shipped[] = {"mayfly-monitor", "vmlinux", "initramfs"};
    const uint64_t vm_size[] = {spec->vm_size.memory, spec->vm_size.disk, spec->vm_size.cpus};
    const char *digest = spec->root_digest;
    char boot_id[BOOT_ID_SIZE];
    struct sha256 hash;

    if (strncmp(digest, "sha256:", 7) != 0 || strspn(digest + 7, "0123456789abcdef") != 64)
        return fail(err, ERROR_BAD_IMAGE, "the image's digest is malformed");
    if (kvm_host_boot_id(boot_id, err) < 0)
        return -1;
    sha256_begin(&hash);
    sha256_add(&hash, boot_id, strlen(boot_id));
    /* The digest is in the name too, but template_lock() tells templates apart by the key alone. */
    sha256_add(&hash, digest, strlen(digest));
    sha256_add(&hash, vm_size, sizeof(vm_size));
    sha256_add(&hash, arch_command_line, strlen(arch_command_line));
    if (spec->warm_up)
        sha256_add(&hash, spec->warm_up->key, strlen(spec->warm_up->key) + 1);
    for (size_t i = 0; i < ARRAY_LEN(shipped); i++) {
        if (hash_shipped(&hash, shipped[i], err) < 0)
            return -1;
    }
    struct sha256_digest key = sha256_end(&hash);
    snprintf(name, NAME_SIZE, "%.64s-%.32s", digest + 7, key.hex);
    return 0;
}

/* Returns the space that all templates take, and finds the oldest other than `keep`. */
static uint64_t scan_cache(DIR *listing, const char *keep, char oldest[NAME_MAX + 1])
{
    time_t oldest_time = 0;
    uint64_t total = 0;
    struct stat info;

    oldest[0] = '\0';
    rewinddir(listing);
    /* cppcheck-suppress readdirCalled ; the stream is not shared */
    for (const struct dirent *entry; (entry = readdir(listing));) {
        /* A name with a dot belongs to a build: see template_lock.h. */
        if (strchr(entry->d_name, '.') ||
            fstatat(dirfd(listing), entry->d_name, &info, AT_SYMLINK_NOFOLLOW) < 0 ||
            !S_ISREG(info.st_mode))
            continue;
        total += (uint64_t)info.st_blocks * 512;
        if (strcmp(entry->d_name, keep) != 0 && (!oldest[0] || info.st_mtime < oldest_time)) {
            snprintf(oldest, NAME_MAX + 1, "%s", entry->d_name);
            oldest_time = info.st_mtime;
        }
    }
    return total;
}

/* Clones of a removed template run on, since they hold it open. */
void template_prune(int folder, const char *keep, uint64_t size_max)
{
    SCOPED_FD int fd = openat(folder, ".", O_RDONLY | O_DIRECTORY | O_CLOEXEC);
    DIR *listing = fd < 0 ? NULL : fdopendir(fd);
    char oldest[NAME_MAX + 1];

    if (!listing)
        return;
    fd_take(&fd);
    while (scan_cache(listing, keep, oldest) > size_max && unlinkat(folder, oldest, 0) == 0)
        continue;
    closedir(listing);
}

static uint64_t cache_size_max(int folder)
{
    struct statfs info;

    if (fstatfs(folder, &info) < 0 || info.f_blocks == 0)
        return TEMPLATES_SIZE_MAX;
    return MIN(info.f_blocks * (uint64_t)info.f_frsize / 2, TEMPLATES_SIZE_MAX);
}

/* The sync reports a write that the host failed in the background, which would read as zeros. */
static int copy_draft(int draft, int fd, const struct vm_size *vm_size)
{
    const uint64_t state = vm_size->disk + vm_size->memory;
    struct sparse_writer writer = {.fd = fd};
    struct base_seal seal;
    struct stat info;

    if (base_seal(draft, vm_size, &seal) < 0 || fstat(draft, &info) < 0 ||
        scratch_resize(fd, (uint64_t)info.st_size) < 0 ||
        scratch_copy(draft, &writer, 0, vm_size->disk, SPARSE_PAGE) < 0 ||
        scratch_copy(draft, &writer, vm_size->disk, state,
                     sparse_unit_for_mapping(&writer, TEMPLATE_GRAIN)) < 0 ||
        scratch_copy(draft, &writer, state, (uint64_t)info.st_size, SPARSE_PAGE) < 0 ||
        fdatasync(fd) < 0)
        return -1;
    check_stamp_set(fd, seal.checksum);
    return 0;
}

static int store(int folder, const char *name, int draft, const struct vm_size *vm_size,
                 struct error *err)
{
    char partial[NAME_MAX + 1];

    snprintf(partial, sizeof(partial), "%s.partial", name);
    SCOPED_FD int fd = openat(folder, partial, O_RDWR | O_CREAT | O_EXCL | O_CLOEXEC, 0400);
    if (fd >= 0 && copy_draft(draft, fd, vm_size) == 0 &&
        renameat(folder, partial, folder, name) == 0)
        return 0;
    room_set_error(err, "cannot store a template in the state folder");
    unlinkat(folder, partial, 0);
    return -1;
}

/* A template is built in memory. Its guest writes through a mapping, where a full or failing disk
 * could be neither foreseen nor reported. */
static int build_as(int folder, const char *name, const struct vm_spec *spec,
                    template_builder *build, struct error *err)
{
    SCOPED_FD int draft = memfd_create("template", MFD_CLOEXEC);

    if (draft < 0)
        return fail_errno(err, "cannot make a template");
    if (build(spec, draft, err) < 0)
        return -1;
    if (store(folder, name, draft, &spec->vm_size, err) == 0)
        return 0;
    if (err->code != ERROR_DISK_FULL)
        return -1;
    /* The disk is full. The other templates are only a cache, so evict them all and retry. */
    template_prune(folder, name, 0);
    return store(folder, name, draft, &spec->vm_size, err);
}

/* Returns -1 if the template is missing or truncated, or is damaged and snapshots may come to rest
 * on it. It is then removed. */
static int open_cached(int folder, const char *name, const struct vm_spec *spec)
{
    const struct vm_size *vm_size = &spec->vm_size;
    SCOPED_FD int fd = openat(folder, name, O_RDONLY | O_NOFOLLOW | O_CLOEXEC);
    struct base_seal seal;
    struct stat info;

    if (fd < 0 || fstat(fd, &info) < 0)
        return -1;
    if ((uint64_t)info.st_size <= vm_size->disk + vm_size->memory ||
        (spec->can_save && base_check(fd, &seal) < 0)) {
        unlinkat(folder, name, 0);
        return -1;
    }
    if (time(NULL) - info.st_mtime > TOUCH_SECONDS)
        futimens(fd, NULL);
    return fd_take(&fd);
}

int template_open(const struct vm_spec *spec, template_builder *build, struct error *err)
{
    SCOPED_FD int folder = paths_open_state("templates", err);
    char name[NAME_SIZE];

    if (folder < 0 || name_template(spec, name, err) < 0)
        return -1;
    int fd = open_cached(folder, name, spec);
    if (fd >= 0)
        return fd;

    if (template_lock(folder, name, err) < 0)
        return -1;
    fd = open_cached(folder, name, spec);
    if (fd >= 0)
        return fd;
    if (build_as(folder, name, spec, build, err) < 0) {
        template_share_failure(folder, name, err);
        return -1;
    }
    fd = open_cached(folder, name, spec);
    if (fd < 0)
        return fail_errno(err, "cannot open the new template");
    template_prune(folder, name, cache_size_max(folder));
    return fd;
}
