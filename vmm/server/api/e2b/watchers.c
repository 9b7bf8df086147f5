#include "vmm/server/api/e2b/watchers.h"

#include <stdio.h>
#include <string.h>

#include "vmm/base/fd.h"
#include "vmm/base/memory.h"
#include "vmm/base/random.h"
#include "vmm/base/thread.h"
#include "vmm/server/api/e2b/entries.h"
#include "vmm/server/sessions.h"

/* Ids are random, so that one from before a restart of the server names no new watcher. */
#define ID_DIGITS 16

struct watcher {
    struct watcher_id id;
    char sandbox[SANDBOX_ID_SIZE];
    int64_t started; /* the sandbox's, which changes when it is resumed */
    bool taken;      /* by a request, which alone may then use the members below */
    struct file_call watch;
    struct error failure; /* has a code once the watch has ended */
    struct watcher *next;
};

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static pthread_cond_t put_back = PTHREAD_COND_INITIALIZER;
static struct watcher *watchers;

static bool is_of(const struct watcher *watcher, const struct sandbox_entry *sandbox)
{
    return !strcmp(watcher->sandbox, sandbox->id) && watcher->started == sandbox->started;
}

static void drop(struct watcher **slot)
{
    struct watcher *watcher = *slot;

    *slot = watcher->next;
    file_call_close(&watcher->watch);
    free(watcher);
}

/* The supervisor counts only live watches. One that has failed stays here until it is removed. */
int watchers_add(const struct sandbox_entry *sandbox, struct file_call *watch,
                 struct watcher_id *id, struct error *err)
{
    HOLD(&lock);
    size_t count = 0;

    for (struct watcher **slot = &watchers; *slot;) {
        if (!(*slot)->taken && !strcmp((*slot)->sandbox, sandbox->id) &&
            (*slot)->started < sandbox->started) {
            drop(slot);
            continue;
        }
        count += is_of(*slot, sandbox);
        slot = &(*slot)->next;
    }
    if (count >= CONTROL_WATCHES_MAX)
        return fail(err, ERROR_OVERLOADED, "the session already has %d watchers",
                    CONTROL_WATCHES_MAX);
    struct watcher *watcher = memory_new(1, sizeof(*watcher));
    random_hex(id->text, ID_DIGITS);
    *watcher =
        (struct watcher){*id, .started = sandbox->started, .watch = *watch, .next = watchers};
    snprintf(watcher->sandbox, sizeof(watcher->sandbox), "%s", sandbox->id);
    watcher->watch.link.cancel = -1;
    *watch = FILE_CALL_NONE;
    watchers = watcher;
    return 0;
}

/* Call under the lock. Waits until no other request has the watcher. */
static struct watcher **find(const struct sandbox_entry *sandbox, const char *id, struct error *err)
{
    for (struct watcher **slot = &watchers; id && *slot;) {
        if (!is_of(*slot, sandbox) || strcmp(id, (*slot)->id.text) != 0) {
            slot = &(*slot)->next;
            continue;
        }
        if (!(*slot)->taken)
            return slot;
        pthread_cond_wait(&put_back, &lock);
        slot = &watchers;
    }
    error_set(err, ERROR_NOT_FOUND, "there is no such watcher");
    return NULL;
}

json_object *watchers_poll(const struct sandbox_entry *sandbox, const char *id, struct exchange *x,
                           struct error *err)
{
    HOLD(&lock);
    struct watcher **slot = find(sandbox, id, err);
    json_object *changes = NULL;

    if (!slot)
        return NULL;
    struct watcher *watcher = *slot;
    watcher->taken = true;
    pthread_mutex_unlock(&lock);
    if (!watcher->failure.code) {
        file_call_sync(&watcher->watch);
        changes = entries_gather(x, &watcher->watch, err);
    }
    if (!changes && !watcher->failure.code)
        watcher->failure = *err;
    *err = watcher->failure;
    pthread_mutex_lock(&lock);
    watcher->taken = false;
    pthread_cond_broadcast(&put_back);
    return changes;
}

int watchers_remove(const struct sandbox_entry *sandbox, const char *id, struct error *err)
{
    HOLD(&lock);
    struct watcher **slot = find(sandbox, id, err);

    if (slot)
        drop(slot);
    return slot ? 0 : -1;
}

void watchers_sweep(void)
{
    HOLD(&lock);

    for (struct watcher **slot = &watchers; *slot;) {
        if (!(*slot)->taken && fd_wait((*slot)->watch.link.fd, POLLRDHUP, clock_now()) == 0 &&
            !sessions_is_running((*slot)->sandbox))
            drop(slot);
        else
            slot = &(*slot)->next;
    }
}
