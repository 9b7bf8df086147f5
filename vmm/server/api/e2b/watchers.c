#include "vmm/server/api/e2b/watchers.h"

#include <inttypes.h>
#include <pthread.h>
#include <stdio.h>
#include <string.h>

#include "vmm/server/api/e2b/entries.h"

struct watcher {
    struct watcher_id id;
    struct session_file *watch; /* NULL in a free slot */
    struct error failure;       /* has a code once the watch has ended */
};

struct watchers {
    pthread_mutex_t lock;
    uint64_t last_id;
    struct watcher slots[SESSION_WATCHES_MAX];
};

struct watchers *watchers_new(struct error *err)
{
    struct watchers *watchers = calloc(1, sizeof(*watchers));

    if (watchers)
        pthread_mutex_init(&watchers->lock, NULL);
    else
        (void)fail_memory(err);
    return watchers;
}

void watchers_free(struct watchers **watchers)
{
    if (!*watchers)
        return;
    for (size_t i = 0; i < SESSION_WATCHES_MAX; i++)
        session_file_close(&(*watchers)->slots[i].watch);
    pthread_mutex_destroy(&(*watchers)->lock);
    free(TAKE(*watchers));
}

struct watcher_id watchers_add(struct watchers *watchers, struct session_file *watch)
{
    struct watcher *slot = watchers->slots;
    struct watcher_id id;

    pthread_mutex_lock(&watchers->lock);
    while (slot->watch)
        slot++;
    snprintf(id.text, sizeof(id.text), "w%" PRIu64, ++watchers->last_id);
    *slot = (struct watcher){id, .watch = watch};
    pthread_mutex_unlock(&watchers->lock);
    return id;
}

static struct watcher *find(struct watchers *watchers, const char *id, struct error *err)
{
    for (size_t i = 0; id && i < SESSION_WATCHES_MAX; i++) {
        if (watchers->slots[i].watch && !strcmp(id, watchers->slots[i].id.text))
            return &watchers->slots[i];
    }
    error_set(err, ERROR_NOT_FOUND, "there is no such watcher");
    return NULL;
}

json_object *watchers_poll(struct watchers *watchers, struct exchange *x, const char *id,
                           struct error *err)
{
    json_object *changes = NULL;

    pthread_mutex_lock(&watchers->lock);
    struct watcher *watcher = find(watchers, id, err);
    if (watcher && !watcher->failure.code &&
        session_file_sync(watcher->watch, &watcher->failure) == 0)
        changes = entries_gather(x, watcher->watch, true, &watcher->failure);
    if (watcher && !changes)
        *err = watcher->failure;
    pthread_mutex_unlock(&watchers->lock);
    return changes;
}

int watchers_remove(struct watchers *watchers, const char *id, struct error *err)
{
    pthread_mutex_lock(&watchers->lock);
    struct watcher *watcher = find(watchers, id, err);
    if (watcher)
        session_file_close(&watcher->watch);
    pthread_mutex_unlock(&watchers->lock);
    return watcher ? 0 : -1;
}
