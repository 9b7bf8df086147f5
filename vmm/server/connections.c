#include "vmm/server/connections.h"

#include <stdbool.h>
#include <sys/queue.h>
#include <sys/socket.h>

#include "vmm/base/clock.h"
#include "vmm/base/thread.h"
#include "vmm/server/metrics.h"

/* Bytes a second: the slowest client that is served. */
#define RATE_MIN (16 * KIB)
/* A reader may pause for this many times the patience. */
#define STREAM_TIMEOUT_FACTOR 10
/* Beyond this, each newcomer displaces a connection that rests or has no key. */
#define CROWD (CONNECTIONS_MAX - CONNECTIONS_MAX / 8)

struct connection {
    TAILQ_ENTRY(connection) link;
    int socket;
    int64_t timeout;
    int64_t deadline;
    int64_t left;                          /* while paused */
    const atomic_bool *is_unauthenticated; /* its request's; NULL while it rests */
    bool resting;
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

static bool gives_way(const struct connection *connection)
{
    return !connection->cut && (connection->resting || (connection->is_unauthenticated &&
                                                        *connection->is_unauthenticated));
}

static void make_room(void)
{
    struct connection *oldest = NULL;

    for (struct connection *each = TAILQ_FIRST(&connections); each; each = TAILQ_NEXT(each, link)) {
        if (gives_way(each) && (!oldest || each->deadline < oldest->deadline))
            oldest = each;
    }
    if (oldest)
        cut(oldest);
}

struct connection *connection_open(int socket, int64_t timeout)
{
    HOLD(&mutex);
    struct connection *connection = malloc(sizeof(*connection));

    if (!connection)
        return NULL;
    if (++count > CROWD)
        make_room();
    *connection = (struct connection){
        .socket = socket, .timeout = timeout, .deadline = clock_now() + timeout, .resting = true};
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

void connection_rest(struct connection *connection)
{
    HOLD(&mutex);

    connection->resting = true;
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

    /* Time is not saved up: a fast start buys no long silence. */
    connection->left = connection->resting
                           ? connection->timeout
                           : MIN(connection->deadline - clock_now(), connection->timeout);
    connection->resting = false;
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
