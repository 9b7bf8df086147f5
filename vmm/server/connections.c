#include "vmm/server/connections.h"

#include <stdbool.h>
#include <sys/queue.h>
#include <sys/socket.h>

#include "vmm/base/clock.h"
#include "vmm/base/memory.h"
#include "vmm/base/thread.h"
#include "vmm/server/metrics.h"

/* Bytes a second: the slowest client that is served. */
#define RATE_MIN (16 * KIB)
/* The reader of a stream may pause for this many times the client timeout. */
#define STREAM_TIMEOUT_FACTOR 10
/* Above this count, each new connection evicts one that is idle or unauthenticated. */
#define EVICTION_THRESHOLD (CONNECTIONS_MAX - CONNECTIONS_MAX / 8)

struct connection {
    TAILQ_ENTRY(connection) link;
    int socket;
    int64_t timeout;
    int64_t deadline;
    int64_t left;                          /* while paused */
    const atomic_bool *is_unauthenticated; /* its request's; NULL while idle */
    bool idle;
    bool cut;
};

static const struct metric cut_off = {"mayfly_connections_cut_total",
                                      "Connections closed for being idle or slow."};

static pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER;
static TAILQ_HEAD(, connection) connections = TAILQ_HEAD_INITIALIZER(connections);
static size_t count;

static void cut(struct connection *connection)
{
    shutdown(connection->socket, SHUT_RDWR);
    connection->cut = true;
    metrics_count(&cut_off, "");
}

static bool is_evictable(const struct connection *connection)
{
    return !connection->cut && (connection->idle || (connection->is_unauthenticated &&
                                                     *connection->is_unauthenticated));
}

static void evict_oldest(void)
{
    struct connection *oldest = NULL;

    for (struct connection *each = TAILQ_FIRST(&connections); each; each = TAILQ_NEXT(each, link)) {
        if (is_evictable(each) && (!oldest || each->deadline < oldest->deadline))
            oldest = each;
    }
    if (oldest)
        cut(oldest);
}

struct connection *connection_open(int socket, int64_t timeout)
{
    HOLD(&mutex);
    struct connection *connection = memory_new(1, sizeof(*connection));

    if (++count > EVICTION_THRESHOLD)
        evict_oldest();
    *connection = (struct connection){
        .socket = socket, .timeout = timeout, .deadline = clock_now() + timeout, .idle = true};
    TAILQ_INSERT_HEAD(&connections, connection, link);
    return connection;
}

void connection_close(struct connection *connection)
{
    HOLD(&mutex);

    TAILQ_REMOVE(&connections, connection, link);
    count--;
    free(connection);
}

void connection_set_idle(struct connection *connection)
{
    HOLD(&mutex);

    connection->idle = true;
    connection->is_unauthenticated = NULL;
    connection->deadline = clock_now() + connection->timeout;
}

void connection_watch(struct connection *connection, const atomic_bool *is_unauthenticated)
{
    HOLD(&mutex);

    connection->is_unauthenticated = is_unauthenticated;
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
