#include "vmm/egress/worker.h"

#include <malloc.h>
#include <pthread.h>
#include <signal.h>
#include <stdio.h>
#include <sys/prctl.h>
#include <sys/socket.h>

#define STACK_SIZE (512 * KIB)

static struct slot {
    struct worker_connection connection;
    void (*serve)(struct worker_connection *connection); /* NULL while it is free */
} slots[CONNECTIONS_MAX];
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static pthread_cond_t freed = PTHREAD_COND_INITIALIZER;

int worker_prepare(struct error *err)
{
    signal(SIGPIPE, SIG_IGN);
    /* A malloc arena for each thread would reserve more address space than the jail allows. */
    mallopt(M_ARENA_MAX, 2);
    return prctl(PR_SET_DUMPABLE, 0, 0, 0, 0) < 0 ? fail_errno(err, "cannot stop core dumps") : 0;
}

void worker_greet(bool failed, const char *text)
{
    struct greeting greeting = {.failed = failed};

    snprintf(greeting.text, sizeof(greeting.text), "%s", text);
    (void)!message_send(EGRESS_CONTROL_FD, &greeting, sizeof(greeting), NULL, 0);
}

static void *run_slot(void *context)
{
    struct slot *slot = context;

    slot->serve(&slot->connection);
    pthread_mutex_lock(&lock);
    message_fds_close(&slot->connection.fds);
    slot->serve = NULL;
    pthread_cond_signal(&freed);
    pthread_mutex_unlock(&lock);
    return NULL;
}

static bool start_thread(const struct slot *wanted, const pthread_attr_t *attributes)
{
    struct slot *slot = slots;
    pthread_t thread;

    pthread_mutex_lock(&lock);
    while (slot < slots + CONNECTIONS_MAX && slot->serve)
        slot++;
    bool started = slot < slots + CONNECTIONS_MAX;
    if (started) {
        *slot = *wanted;
        started = pthread_create(&thread, attributes, run_slot, slot) == 0;
        slot->serve = started ? slot->serve : NULL;
    }
    pthread_mutex_unlock(&lock);
    return started;
}

void worker_serve(void (*serve)(struct worker_connection *connection), size_t fd_count)
{
    struct slot next = {.serve = serve};
    struct worker_connection *connection = &next.connection;
    pthread_attr_t attributes;

    pthread_attr_init(&attributes);
    pthread_attr_setstacksize(&attributes, STACK_SIZE);
    pthread_attr_setdetachstate(&attributes, PTHREAD_CREATE_DETACHED);
    while (message_receive(EGRESS_CONTROL_FD, &connection->message, sizeof(connection->message),
                           &connection->fds, 0) > 0) {
        if (connection->fds.count != fd_count || !start_thread(&next, &attributes))
            message_fds_close(&connection->fds);
    }
    pthread_attr_destroy(&attributes);
}

void worker_finish(void)
{
    pthread_mutex_lock(&lock);
    for (size_t i = 0; i < CONNECTIONS_MAX; i++) {
        for (size_t j = 0; slots[i].serve && j < slots[i].connection.fds.count; j++)
            shutdown(slots[i].connection.fds.fds[j], SHUT_RDWR);
    }
    for (size_t i = 0; i < CONNECTIONS_MAX; i++) {
        while (slots[i].serve)
            pthread_cond_wait(&freed, &lock);
    }
    pthread_mutex_unlock(&lock);
}
