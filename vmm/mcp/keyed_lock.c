#include "vmm/mcp/keyed_lock.h"

#include <poll.h>
#include <string.h>

#include "vmm/base/clock.h"
#include "vmm/base/fd.h"
#include "vmm/base/thread.h"

#define CANCEL_CHECK_INTERVAL (200 * MILLISECOND)

static pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER;
static pthread_cond_t released = PTHREAD_COND_INITIALIZER;
static struct keyed_lock *held;

static struct keyed_lock **find(const char *key)
{
    struct keyed_lock **slot = &held;

    while (*slot && strcmp((*slot)->key, key) != 0)
        slot = &(*slot)->next;
    return slot;
}

int keyed_lock_take(struct keyed_lock *lock, const char *key, int cancel, struct error *err)
{
    HOLD(&mutex);

    while (*find(key)) {
        if (fd_wait(cancel, POLLIN, clock_now()) == 0)
            return fail(err, ERROR_INTERRUPTED, "the call was cancelled");
        condition_wait(&released, &mutex, clock_now() + CANCEL_CHECK_INTERVAL);
    }
    *lock = (struct keyed_lock){key, held};
    held = lock;
    return 0;
}

void keyed_lock_release(struct keyed_lock *lock)
{
    if (!lock->key)
        return;
    HOLD(&mutex);
    *find(lock->key) = lock->next;
    lock->key = NULL;
    pthread_cond_broadcast(&released);
}
