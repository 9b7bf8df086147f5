/* The file is polled, since inotify misses network file systems and links that are moved. */
#include "vmm/server/keys_watch.h"

#include <string.h>
#include <sys/stat.h>

#include "vmm/base/thread.h"
#include "vmm/server/log.h"
#include "vmm/server/priming.h"

/* Differs after any change to the file. All zeros if there is no file. */
struct file_version {
    uint64_t device;
    uint64_t inode;
    int64_t size;
    struct timespec changed;
};

static const struct key_sources *watched;
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER; /* held through each load */
static struct file_version seen;
static bool has_failed;

static struct file_version version_of(const char *path)
{
    struct stat info;

    if (!path || stat(path, &info) < 0)
        return (struct file_version){0};
    return (struct file_version){info.st_dev, info.st_ino, info.st_size, info.st_ctim};
}

void keys_watch_begin(const struct key_sources *sources)
{
    watched = sources;
    seen = version_of(sources->keys_file);
}

const struct key_sources *keys_watch_sources(void)
{
    return watched;
}

void keys_watch_poll(const struct key_sources *sources)
{
    HOLD(&lock);
    const struct file_version now = version_of(sources->keys_file);
    const bool changed = memcmp(&now, &seen, sizeof(now)) != 0;
    struct error err;

    if (!changed && !has_failed)
        return;
    seen = now;
    has_failed = tenants_update(sources, &err) < 0;
    if (has_failed && !changed)
        return;
    priming_refresh();
    if (has_failed)
        log_failure("reload_failed", &err);
    else
        log_event("keys_reloaded", NULL);
}

void keys_watch_reload(void)
{
    HOLD(&lock);
    struct error err;
    const int status = tenants_load(watched, &err);

    priming_refresh();
    if (status < 0)
        log_failure("reload_failed", &err);
    else
        log_event("reloaded", NULL);
}
