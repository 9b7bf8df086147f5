/* Reports changes in a folder, and if asked in all the folders below it, from inotify. */
#include <dirent.h>
#include <errno.h>
#include <poll.h>
#include <stdio.h>
#include <string.h>
#include <sys/inotify.h>
#include <sys/ioctl.h>
#include <unistd.h>

#include "guest-agent/files/file_call.h"
#include "vmm/base/fd.h"
#include "vmm/base/memory.h"
#include "vmm/base/pathname.h"

#define APPEARED (IN_CREATE | IN_MOVED_TO)

static const struct {
    uint32_t mask;
    const char *name;
} changes[] = {
    {APPEARED, "create"},      {IN_MODIFY, "write"}, {IN_DELETE, "remove"},
    {IN_MOVED_FROM, "rename"}, {IN_ATTRIB, "chmod"},
};

struct watcher {
    struct file_call *call;
    int fd;
    int root;
    bool recursive;
    json_object *folders; /* each watch's path, by its number */

    /* A folder's own watch ends only once nothing refers to it, so its parent is watched too. */
    int parent;
    char real[PATH_MAX];
};

struct watch_key {
    char text[16];
};

static struct watch_key key_of(int watch)
{
    struct watch_key key;

    snprintf(key.text, sizeof(key.text), "%d", watch);
    return key;
}

static int report(struct watcher *watcher, const char *path, const char *change, struct error *err)
{
    SCOPED_JSON json_object *item = json_new_object();
    const char *name = path + strlen(watcher->call->path);

    json_set_text(item, "name", name + (*name == '/'));
    json_set_text(item, "change", change);
    if (json_get_flag(watcher->call->request, "entries"))
        json_set(item, "entry", file_entry_describe(path));
    return file_call_send(watcher->call, item, err);
}

static void close_folder(DIR **folder)
{
    if (*folder)
        closedir(*folder);
}

/* With `is_new`, also reports the entries that the folder gained before it was watched. */
static int add_folder(struct watcher *watcher, const char *path, bool is_new, struct error *err)
{
    const bool is_root = watcher->root < 0;
    int watch = inotify_add_watch(watcher->fd, path,
                                  APPEARED | IN_MODIFY | IN_DELETE | IN_MOVED_FROM | IN_ATTRIB |
                                      IN_ONLYDIR | IN_EXCL_UNLINK | (is_root ? 0 : IN_DONT_FOLLOW));

    if (watch < 0 && errno == ENOSPC)
        return fail(err, ERROR_TOO_LARGE, "there are too many folders to watch");
    if (watch < 0 && (is_root || (errno != ENOENT && errno != ENOTDIR)))
        return file_call_fail(err, "watch", path);
    if (watch < 0)
        return 0;
    if (is_root)
        watcher->root = watch;
    json_set_text(watcher->folders, key_of(watch).text, path);

    SCOPED(close_folder) DIR *folder = watcher->recursive ? opendir(path) : NULL;
    SCOPED_FREE char *child = memory_new(PATH_MAX, 1);
    /* cppcheck-suppress readdirCalled */
    for (const struct dirent *entry; folder && (entry = readdir(folder));) {
        if (!pathname_fold(path, entry->d_name, child) || strlen(child) <= strlen(path))
            continue;
        if ((is_new && report(watcher, child, "create", err) < 0) ||
            (entry->d_type == DT_DIR && add_folder(watcher, child, is_new, err) < 0))
            return -1;
    }
    return 0;
}

/* A folder that moves is watched afresh under its new name, if that is within the tree. */
static void drop_folders(struct watcher *watcher, const char *path)
{
    json_object_object_foreach (watcher->folders, key, folder) {
        if (pathname_is_within(json_text(folder), path)) {
            inotify_rm_watch(watcher->fd, (int)strtol(key, NULL, 10));
            json_object_object_del(watcher->folders, key);
        }
    }
}

static int take_event(struct watcher *watcher, const struct inotify_event *event, struct error *err)
{
    const char *folder = json_get_text(watcher->folders, key_of(event->wd).text);
    char path[PATH_MAX];

    if (event->mask & IN_Q_OVERFLOW)
        return fail(err, ERROR_TOO_LARGE,
                    "changes came faster than they were read, and some are lost");
    if ((event->mask & IN_IGNORED && event->wd == watcher->root) ||
        (event->wd == watcher->parent && event->len > 0 &&
         !strcmp(event->name, pathname_last(watcher->real))))
        return fail(err, ERROR_NOT_FOUND, "the watched folder was removed or renamed");
    if (event->mask & IN_IGNORED)
        json_object_object_del(watcher->folders, key_of(event->wd).text);
    if (event->len == 0 || !folder || !pathname_fold(folder, event->name, path))
        return 0;
    for (size_t i = 0; i < ARRAY_LEN(changes); i++) {
        if (event->mask & changes[i].mask && report(watcher, path, changes[i].name, err) < 0)
            return -1;
    }
    if (!watcher->recursive || !(event->mask & IN_ISDIR))
        return 0;
    if (event->mask & IN_MOVED_FROM)
        drop_folders(watcher, path);
    return event->mask & APPEARED ? add_folder(watcher, path, event->mask & IN_CREATE, err) : 0;
}

/* Reads only the events that are queued now, so that a busy folder cannot delay a PONG. */
static int take_events(struct watcher *watcher, struct error *err)
{
    _Alignas(struct inotify_event) char events[16 * KIB];
    int queued = 0;
    ssize_t count;

    ioctl(watcher->fd, FIONREAD, &queued);
    for (; queued > 0 && (count = read(watcher->fd, events, sizeof(events))) > 0;
         queued -= (int)count) {
        for (const char *at = events; at < events + count;) {
            const struct inotify_event *event = (const void *)at;
            if (take_event(watcher, event, err) < 0)
                return -1;
            at += sizeof(*event) + event->len;
        }
    }
    return 0;
}

static int step(struct watcher *watcher, struct error *err)
{
    struct link *link = watcher->call->link;
    struct pollfd waits[] = {{link->fd, POLLIN, 0}, {watcher->fd, POLLIN, 0}};
    struct frame frame;
    int asked = link_next(link, &frame, err);

    if (asked < 0 || take_events(watcher, err) < 0)
        return -1;
    if (asked) {
        link_put(link, FRAME_PONG, 0, NULL, 0);
        return 0;
    }
    if (link_flush(link, err) < 0)
        return -1;
    if (TEMP_FAILURE_RETRY(poll(waits, ARRAY_LEN(waits), -1)) < 0)
        return fail_errno(err, "cannot wait for changes");
    return waits[0].revents ? link_read(link, err) : 0;
}

static int watch_parent(struct watcher *watcher, struct error *err)
{
    char parent[PATH_MAX];

    if (!realpath(watcher->call->path, watcher->real) ||
        !pathname_fold(watcher->real, "..", parent))
        return file_call_fail(err, "watch", watcher->call->path);
    if (!strcmp(parent, watcher->real))
        return 0;
    watcher->parent = inotify_add_watch(watcher->fd, parent, IN_DELETE | IN_MOVED_FROM);
    return watcher->parent < 0 ? file_call_fail(err, "watch", parent) : 0;
}

int file_watch(struct file_call *call, struct error *err)
{
    SCOPED_FD int fd = inotify_init1(IN_NONBLOCK | IN_CLOEXEC);
    SCOPED_JSON json_object *folders = json_new_object();
    struct watcher watcher = {call,    fd,          -1, json_get_flag(call->request, "recursive"),
                              folders, .parent = -1};

    if (fd < 0)
        return file_call_fail(err, "watch", call->path);
    if (watch_parent(&watcher, err) < 0 || add_folder(&watcher, call->path, false, err) < 0)
        return -1;
    while (step(&watcher, err) == 0)
        continue;
    return -1;
}
