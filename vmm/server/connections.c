#include "vmm/server/connections.h"

#include <stdbool.h>
#include <sys/queue.h>
#include <sys/resource.h>
#include <sys/socket.h>

#include "vmm/base/clock.h"
#include "vmm/base/memory.h"
#include "vmm/base/thread.h"
#include "vmm/server/metrics.h"
#include "vmm/server/share.h"

/* Bytes a second: the slowest client that is served. */
#define RATE_MIN (16 * KIB)
/* The reader of a stream may pause for this many times the client timeout. */
#define STREAM_TIMEOUT_FACTOR 10
#define DEFAULT_MAX 8192
/* For each connection: its socket, three for the exchange, and a sandbox's folder and socket. */
#define DESCRIPTORS_EACH 6
/* There is room for this many connections that are not charged, plus 1/8 of the maximum. */
#define UNCHARGED_MIN 64

struct eviction_list {
    TAILQ_HEAD(, connection) oldest_first;
    size_t count;
};

struct connection {
    TAILQ_ENTRY(connection) link;
    TAILQ_ENTRY(connection) eviction_link;
    struct eviction_list *list; /* the one that it is in, if any */
    int socket;
    int64_t timeout;
    int64_t deadline;
    int64_t left;                  /* while paused */
    const atomic_bool *is_charged; /* its request's; NULL while idle */
    bool idle;
    bool cut;
};

static const struct metric cut_off = {"mayfly_connections_cut_total",
                                      "Connections closed for being idle or slow."};

static pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER;
static TAILQ_HEAD(, connection) connections = TAILQ_HEAD_INITIALIZER(connections);
/* Connections that keys keep open between requests, and the others that are not known to be
 * charged. The longer list loses one, so that a flood of one kind leaves the other kind alone. */
static struct eviction_list kept_alive = {TAILQ_HEAD_INITIALIZER(kept_alive.oldest_first), 0};
static struct eviction_list others = {TAILQ_HEAD_INITIALIZER(others.oldest_first), 0};
static size_t count; /* of those that have not been cut */
static size_t count_max;

unsigned connections_configure(unsigned max)
{
    struct rlimit descriptors = {0};

    getrlimit(RLIMIT_NOFILE, &descriptors);
    if (max == 0)
        max = (unsigned)MIN(descriptors.rlim_cur / DESCRIPTORS_EACH / 8 * 7, DEFAULT_MAX);
    share_configure(RESOURCE_CONNECTIONS, max);
    count_max = max + max / 8 + UNCHARGED_MIN;
    return (unsigned)count_max + SOMAXCONN;
}

/* Moves the connection to the end of `list`, or if that is NULL, out of both. */
static void move_to(struct eviction_list *list, struct connection *connection)
{
    if (connection->list) {
        TAILQ_REMOVE(&connection->list->oldest_first, connection, eviction_link);
        connection->list->count--;
    }
    connection->list = connection->cut ? NULL : list;
    if (connection->list) {
        TAILQ_INSERT_TAIL(&list->oldest_first, connection, eviction_link);
        list->count++;
    }
}

static void cut(struct connection *connection)
{
    shutdown(connection->socket, SHUT_RDWR);
    connection->cut = true;
    count--;
    move_to(NULL, connection);
    metrics_count(&cut_off, "");
}

static bool has_charge(const struct connection *connection)
{
    return connection->is_charged && *connection->is_charged;
}

/* A connection that has been charged leaves its list only here, when it comes to the front. */
static void make_room(void)
{
    while (count >= count_max && kept_alive.count + others.count > 0) {
        struct eviction_list *list = kept_alive.count > others.count ? &kept_alive : &others;
        struct connection *oldest = TAILQ_FIRST(&list->oldest_first);

        if (has_charge(oldest))
            move_to(NULL, oldest);
        else
            cut(oldest);
    }
}

struct connection *connection_open(int socket, int64_t timeout)
{
    HOLD(&mutex);
    struct connection *connection = memory_new(1, sizeof(*connection));

    make_room();
    count++;
    *connection = (struct connection){
        .socket = socket, .timeout = timeout, .deadline = clock_now() + timeout, .idle = true};
    TAILQ_INSERT_HEAD(&connections, connection, link);
    move_to(&others, connection);
    return connection;
}

void connection_close(struct connection *connection)
{
    HOLD(&mutex);

    TAILQ_REMOVE(&connections, connection, link);
    move_to(NULL, connection);
    count -= !connection->cut;
    free(connection);
}

void connection_set_idle(struct connection *connection)
{
    HOLD(&mutex);

    move_to(has_charge(connection) ? &kept_alive : &others, connection);
    connection->idle = true;
    connection->is_charged = NULL;
    connection->deadline = clock_now() + connection->timeout;
}

void connection_watch(struct connection *connection, const atomic_bool *is_charged)
{
    HOLD(&mutex);

    connection->is_charged = is_charged;
    move_to(&others, connection);
}

void connection_pause(struct connection *connection)
{
    HOLD(&mutex);

    /* Cap the time left, so that a fast start does not allow a long silence later. */
    connection->left = connection->idle
                           ? connection->timeout
                           : MIN(connection->deadline - clock_now(), connection->timeout);
    connection->idle = false;
    connection->deadline = NO_DEADLINE;
}

void connection_resume(struct connection *connection, uint64_t size)
{
    HOLD(&mutex);

    connection->deadline =
        clock_now() + connection->left + (int64_t)size * (SECOND / (int64_t)RATE_MIN);
}

void connection_resume_stream(struct connection *connection)
{
    HOLD(&mutex);

    connection->deadline = clock_now() + STREAM_TIMEOUT_FACTOR * connection->timeout;
}

void connection_set_upgraded(struct connection *connection)
{
    HOLD(&mutex);

    move_to(has_charge(connection) ? NULL : &others, connection);
    connection->is_charged = NULL;
    connection->deadline = NO_DEADLINE;
}

void connections_sweep(void)
{
    HOLD(&mutex);
    const int64_t now = clock_now();

    for (struct connection *each = TAILQ_FIRST(&connections); each; each = TAILQ_NEXT(each, link)) {
        if (!each->cut && each->deadline < now)
            cut(each);
    }
}

size_t connections_count(void)
{
    HOLD(&mutex);

    return count;
}
