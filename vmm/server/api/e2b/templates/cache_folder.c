#include "vmm/server/api/e2b/templates/cache_folder.h"

#include <dirent.h>
#include <fcntl.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

#include "vmm/base/clock.h"
#include "vmm/base/fd.h"
#include "vmm/base/memory.h"

struct cached_file {
    struct dirent *entry;
    uint64_t size;
    int64_t changed;
};

static int is_visible(const struct dirent *entry)
{
    return entry->d_name[0] != '.';
}

static int oldest_first(const void *first, const void *second)
{
    const struct cached_file *one = first;
    const struct cached_file *other = second;

    return (one->changed > other->changed) - (one->changed < other->changed);
}

static bool drop(int folder, const char *name)
{
    SCOPED_FD int file = openat(folder, name, O_RDWR | O_CLOEXEC);

    return file >= 0 && flock(file, LOCK_EX | LOCK_NB) == 0 && unlinkat(folder, name, 0) == 0;
}

struct cache_usage cache_folder_trim(int folder, struct cache_usage limit, int64_t before)
{
    SCOPED_FREE struct dirent **entries = NULL;
    const int found = scandirat(folder, ".", &entries, is_visible, alphasort);
    const size_t count = (size_t)MAX(found, 0);
    SCOPED_FREE struct cached_file *files = memory_new(count, sizeof(*files));
    struct cache_usage left = {.count = count};

    for (size_t i = 0; i < count; i++) {
        struct stat info = {0};

        fstatat(folder, entries[i]->d_name, &info, 0);
        files[i] = (struct cached_file){entries[i], (uint64_t)info.st_size,
                                        info.st_mtim.tv_sec * SECOND + info.st_mtim.tv_nsec};
        left.size += files[i].size;
    }
    qsort(files, count, sizeof(*files), oldest_first);
    for (size_t i = 0; i < count; i++) {
        if ((left.size > limit.size || left.count > limit.count) && files[i].changed < before &&
            drop(folder, files[i].entry->d_name)) {
            left.size -= files[i].size;
            left.count--;
        }
        free(files[i].entry);
    }
    return left;
}
