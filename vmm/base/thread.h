/* Threads and their locks. */
#pragma once

#include <pthread.h>

#include "vmm/base/error.h"

/* Starts a thread that nobody joins. Fails with ERROR_OVERLOADED. */
MUST_CHECK int thread_start(void *(*run)(void *), void *argument, struct error *err);

static inline void mutex_release(pthread_mutex_t **mutex)
{
    pthread_mutex_unlock(*mutex);
}

/* Holds the mutex until the end of the scope. */
#define HOLD(mutex)                                                                                \
    SCOPED(mutex_release)                                                                          \
    __attribute__((unused)) pthread_mutex_t *held_ = (pthread_mutex_lock(mutex), (mutex))

/* Waits for a signal, or until a clock_now() deadline. It may return early. */
void condition_wait(pthread_cond_t *condition, pthread_mutex_t *mutex, int64_t deadline);
