#include "vmm/base/thread.h"

#include <string.h>

#include "vmm/base/clock.h"

/* Enough for the deepest schema and tree, and small enough for libc to keep stacks for reuse. */
#define STACK_SIZE (4 * MIB)

int thread_start(void *(*run)(void *), void *argument, struct error *err)
{
    pthread_attr_t attributes;
    pthread_t thread;

    pthread_attr_init(&attributes);
    pthread_attr_setdetachstate(&attributes, PTHREAD_CREATE_DETACHED);
    pthread_attr_setstacksize(&attributes, STACK_SIZE);
    int problem = pthread_create(&thread, &attributes, run, argument);
    pthread_attr_destroy(&attributes);
    return problem ? fail(err, ERROR_OVERLOADED, "cannot start a thread: %s", strerror(problem))
                   : 0;
}

void condition_wait(pthread_cond_t *condition, pthread_mutex_t *mutex, int64_t deadline)
{
    const struct timespec until = {deadline / SECOND, deadline % SECOND};

    if (deadline == NO_DEADLINE)
        pthread_cond_wait(condition, mutex);
    else
        pthread_cond_clockwait(condition, mutex, CLOCK_MONOTONIC, &until);
}
