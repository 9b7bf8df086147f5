#include "vmm/egress/worker.h"

#include <fcntl.h>
#include <malloc.h>
#include <pthread.h>
#include <signal.h>
#include <stdio.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/socket.h>
#include <sys/stat.h>

#include "vmm/base/fd.h"
#include "vmm/egress/grant.h"
#include "vmm/egress/plan.h"

#define STACK_SIZE (512 * KIB)

static struct slot {
    struct worker_connection connection;
    void (*serve)(struct worker_connection *connection); /* NULL while it is free */
    struct endpoint endpoint;
    struct granted granted; /* all zeros until it has an endpoint */
} slots[CONNECTIONS_MAX];
static _Thread_local struct slot *own_slot;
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

    own_slot = slot;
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

bool worker_use_endpoint(const struct endpoint *endpoint)
{
    pthread_mutex_lock(&lock);
    const struct granted granted = grant_find(endpoint);
    if (own_slot && granted.is_granted) {
        own_slot->endpoint = *endpoint;
        own_slot->granted = granted;
    }
    pthread_mutex_unlock(&lock);
    return granted.is_granted;
}

static void shut_down(const struct slot *slot)
{
    for (size_t i = 0; slot->serve && i < slot->connection.fds.count; i++)
        shutdown(slot->connection.fds.fds[i], SHUT_RDWR);
}

/* A file that cannot be read grants nothing. */
static void change_grant(int file)
{
    struct error ignored;
    SCOPED_JSON json_object *grant = plan_read(file, &ignored);
    SCOPED_JSON json_object *nothing = json_new_array();

    pthread_mutex_lock(&lock);
    grant_set(json_get(grant, "hosts", json_type_array) ?: nothing);
    for (const struct slot *slot = slots; slot < slots + CONNECTIONS_MAX; slot++) {
        if (!slot->serve || !slot->granted.is_granted)
            continue;
        const struct granted now = grant_find(&slot->endpoint);
        if (!now.is_granted || strcmp(now.address, slot->granted.address) != 0)
            shut_down(slot);
    }
    pthread_mutex_unlock(&lock);
}

static int open_grant(void)
{
    return openat(EGRESS_FOLDER_FD, GRANT_FILE, O_RDONLY | O_NOFOLLOW | O_NONBLOCK | O_CLOEXEC);
}

void worker_follow_grant(void)
{
    static pthread_mutex_t reading = PTHREAD_MUTEX_INITIALIZER;
    static int applied = -1; /* kept open, so that no later file has its inode */
    static ino_t inode;
    struct stat info;

    pthread_mutex_lock(&reading);
    if (fstatat(EGRESS_FOLDER_FD, GRANT_FILE, &info, AT_SYMLINK_NOFOLLOW) == 0 &&
        (applied < 0 || info.st_ino != inode)) {
        fd_close(&applied);
        applied = open_grant();
        inode = fstat(applied, &info) == 0 ? info.st_ino : 0;
        change_grant(applied);
    }
    pthread_mutex_unlock(&reading);
}

/* Whatever the supervisor sent is ignored, since it may have been subverted. */
static void change_in_gateway(struct message_fds *sent)
{
    SCOPED_MESSAGE_FDS struct message_fds files = {0};

    message_fds_close(sent);
    worker_follow_grant();
    while (files.count < 2)
        files.fds[files.count++] = open_grant();
    if (message_send(EGRESS_CONTROL_FD, "", 1, &files, 0) < 0)
        (void)!message_send(EGRESS_CONTROL_FD, "", 1, NULL, 0);
}

static void change_in_broker(struct message_fds *file)
{
    const struct broker_event done = {.type = BROKER_CHANGED};

    change_grant(file->count ? file->fds[0] : -1);
    message_fds_close(file);
    (void)!message_send(EGRESS_CONTROL_FD, &done, sizeof(done), NULL, 0);
}

void worker_serve(void (*serve)(struct worker_connection *connection), enum worker_role role)
{
    const size_t fd_count = role == WORKER_GATEWAY ? 1 : 2;
    struct slot next = {.serve = serve};
    struct worker_connection *connection = &next.connection;
    pthread_attr_t attributes;

    pthread_attr_init(&attributes);
    pthread_attr_setstacksize(&attributes, STACK_SIZE);
    pthread_attr_setdetachstate(&attributes, PTHREAD_CREATE_DETACHED);
    while (message_receive(EGRESS_CONTROL_FD, &connection->message, sizeof(connection->message),
                           &connection->fds, 0) > 0) {
        if (connection->message.changes_grant && role == WORKER_GATEWAY)
            change_in_gateway(&connection->fds);
        else if (connection->message.changes_grant)
            change_in_broker(&connection->fds);
        else if (connection->fds.count != fd_count || !start_thread(&next, &attributes))
            message_fds_close(&connection->fds);
    }
    pthread_attr_destroy(&attributes);
}

void worker_finish(void)
{
    pthread_mutex_lock(&lock);
    for (size_t i = 0; i < CONNECTIONS_MAX; i++)
        shut_down(&slots[i]);
    for (size_t i = 0; i < CONNECTIONS_MAX; i++) {
        while (slots[i].serve)
            pthread_cond_wait(&freed, &lock);
    }
    pthread_mutex_unlock(&lock);
}
