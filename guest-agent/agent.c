#include "guest-agent/agent.h"

#include <errno.h>
#include <linux/fs.h>
#include <signal.h>
#include <sys/ioctl.h>
#include <sys/signalfd.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

#include "guest-agent/files/transfer.h"
#include "guest-agent/measure.h"
#include "guest-agent/volumes/volumes.h"
#include "vmm/base/fd.h"
#include "vmm/base/memory.h"

enum {
    WAIT_LISTENER,
    WAIT_CHILDREN,
    WAIT_PORTS,
    WAIT_CONNECTIONS
};

/* Reaping stops after this many, so that a fork bomb cannot keep the host waiting. */
#define REAP_BATCH 64

int agent_init(struct agent *agent, struct error *err)
{
    sigset_t children;

    *agent = (struct agent){.listener = -1, .changes = -1, .terminals = -1, .groups = GROUPS_NONE};
    agent->ports = FORWARDER_NONE;
    sigemptyset(&children);
    sigaddset(&children, SIGCHLD);
    sigprocmask(SIG_BLOCK, &children, NULL);
    signal(SIGPIPE, SIG_IGN);
    agent->child_signals = signalfd(-1, &children, SFD_NONBLOCK | SFD_CLOEXEC);
    return agent->child_signals < 0 ? fail_errno(err, "cannot watch for children") : 0;
}

void agent_adopt(struct agent *agent, int socket)
{
    if (agent->connection_count >= AGENT_CONNECTIONS_MAX) {
        close(socket);
        return;
    }
    struct connection *connection = memory_new(1, sizeof(*connection));
    *connection = (struct connection){.link = LINK_OVER(socket, FRAME_REQUEST_MAX)};
    agent->connections[agent->connection_count++] = connection;
}

static struct job *find_job(const struct agent *agent, uint32_t id)
{
    for (size_t i = 0; i < agent->job_count; i++) {
        if (agent->jobs[i]->id == id)
            return agent->jobs[i];
    }
    return NULL;
}

static int greet(struct agent *agent, struct link *link, const struct frame *frame,
                 struct error *err)
{
    const uint32_t version = PROTOCOL_VERSION;
    struct hello hello;

    if (frame_copy(frame, &hello, sizeof(hello), err) < 0 || hello.version != version)
        return fail(err, ERROR_GUEST_ERROR, "the agent is from another release: reinstall mayfly");
    if (agent->greet && agent->greet(&hello, err) < 0)
        return -1;
    ioctl(agent->changes, FITHAW, 0); /* fails unless a save has frozen it */
    if (frame->id == HELLO_BUILDS && agent->begin_build && agent->begin_build(err) < 0)
        return -1;
    agent->greeted = true;
    link_put(link, FRAME_WELCOME, 0, &version, sizeof(version));
    return 0;
}

static void report_usage(struct link *link)
{
    const struct guest_usage usage = measure_usage();

    link_put(link, FRAME_USAGE, 0, &usage, sizeof(usage));
}

static int start_job(struct agent *agent, struct link *link, const struct frame *frame,
                     struct error *err)
{
    if (frame->id == 0 || find_job(agent, frame->id))
        return fail(err, ERROR_GUEST_ERROR, "process number %u is not free", frame->id);
    if (agent->job_count == AGENT_JOBS_MAX)
        return fail(err, ERROR_TOO_LARGE, "the guest already runs %d commands", AGENT_JOBS_MAX);
    struct job *job = job_start(frame, &agent->groups, agent->terminals, err);
    if (!job)
        return -1;
    job_attach(job, link, (uint32_t[]){0, 0});
    agent->jobs[agent->job_count++] = job;
    return 0;
}

/* Starts and reaps one process, so that the host has already mapped or translated the kernel's code
 * for that. Nothing from the image runs: the program is the agent, which exits at once. */
static int prewarm(struct agent *agent, struct link *link, struct error *err)
{
    static const char request[] = "{\"command\":[\"/proc/self/exe\"],\"env\":[],\"workdir\":\"/\"}";
    const struct frame start = {.data = request, .size = sizeof(request) - 1};

    if (agent->warm)
        TAKE(agent->warm)();
    struct job *job = job_start(&start, &agent->groups, agent->terminals, err);
    if (!job)
        return -1;
    waitpid(job->pid, NULL, 0);
    (void)group_oom_kills(&job->group);
    agent->groups.spare =
        (struct group){.fd = fd_take(&job->group.fd), .number = job->group.number};
    job_free(job);
    link_put(link, FRAME_PONG, 0, NULL, 0);
    return 0;
}

static int attach(struct job *job, struct link *link, const struct frame *frame, struct error *err)
{
    uint32_t unread[2] = {0, 0};

    if (!job)
        return fail(err, ERROR_GUEST_ERROR, "there is no process number %u", frame->id);
    if (frame->size > 0 && frame_copy(frame, unread, sizeof(unread), err) < 0)
        return -1;
    job_attach(job, link, unread);
    return 0;
}

static void release_jobs(struct agent *agent, const struct link *link)
{
    for (size_t i = 0; i < agent->job_count; i++) {
        if (agent->jobs[i]->link == link)
            agent->jobs[i]->link = NULL;
    }
}

/* A relay from before a save may still hold the ports that the next one needs. */
static void end_relay(struct agent *agent)
{
    if (agent->relay > 0 && kill(agent->relay, SIGKILL) == 0)
        waitpid(agent->relay, NULL, 0);
    agent->relay = 0;
}

/* STOP and SIGNAL still reach the descendants of a process that has ended. Its other frames are
 * ignored. */
static int handle_ended(const struct agent *agent, const struct frame *frame, struct error *err)
{
    uint32_t number = SIGKILL;

    if (frame->type != FRAME_STOP && frame->type != FRAME_SIGNAL)
        return 0;
    if (frame->type == FRAME_SIGNAL && frame_copy(frame, &number, sizeof(number), err) < 0)
        return -1;
    struct group group = group_open_leftover(&agent->groups, frame->id);
    group_signal(&group, 0, (int)number);
    fd_close(&group.fd);
    return 0;
}

/* Hands the connection to a forked child, which closes all other connections and streams. */
static int start_transfer(struct agent *agent, struct connection *connection,
                          const struct frame *frame, struct error *err)
{
    if (connection->is_control)
        return fail(err, ERROR_GUEST_ERROR, "a transfer needs a connection of its own");
    if (frame->type == FRAME_EGRESS)
        end_relay(agent);
    pid_t pid = fork();
    if (pid < 0)
        return fail_errno(err, "cannot start a transfer in the guest");
    if (pid > 0) {
        if (frame->type == FRAME_EGRESS)
            agent->relay = pid;
        connection->broken = true;
        return 0;
    }
    for (size_t i = 0; i < agent->job_count; i++)
        job_free(agent->jobs[i]);
    for (size_t i = 0; i < agent->connection_count; i++) {
        if (agent->connections[i] != connection)
            link_close(&agent->connections[i]->link);
    }
    forwarder_abandon(&agent->ports);
    _exit(transfer_serve(&connection->link, frame, &agent->groups, agent->changes) < 0 ? 1 : 0);
}

/* The scratch disk has no journal, so a copy of it is sound only if it is taken while it is frozen.
 * The sync is for file systems in files on it. The freeze fails if it is frozen already. */
static void freeze_disk(const struct agent *agent)
{
    if (agent->changes < 0)
        return;
    sync();
    ioctl(agent->changes, FIFREEZE, 0);
}

static int dispatch(struct agent *agent, struct connection *connection, const struct frame *frame,
                    struct error *err)
{
    struct link *link = &connection->link;
    struct job *job = find_job(agent, frame->id);

    if (frame->type == FRAME_PING) {
        link_put(link, FRAME_PONG, 0, NULL, 0);
        return 0;
    }
    if (frame->type == FRAME_HELLO)
        return greet(agent, link, frame, err);
    if (frame->type == FRAME_PREWARM)
        return prewarm(agent, link, err);
    if (!agent->greeted)
        return fail(err, ERROR_GUEST_ERROR, "the guest has not been given entropy and the time");

    switch (frame->type) {
    case FRAME_PUT:
    case FRAME_GET:
    case FRAME_LAYER:
    case FRAME_BUILD_MOUNTS:
    case FRAME_EGRESS:
    case FRAME_FILE:
    case FRAME_VOLUME_FILE:
        return start_transfer(agent, connection, frame, err);
    case FRAME_PORT:
        if (connection->is_control)
            return fail_frame(frame, err);
        connection->broken = true;
        return guest_ports_open(&agent->ports, link, frame, err);
    case FRAME_VOLUMES:
        return volumes_serve(link, frame, agent->changes, err);
    case FRAME_USAGE:
        report_usage(link);
        return 0;
    case FRAME_START:
        return start_job(agent, link, frame, err);
    case FRAME_ATTACH:
        return attach(job, link, frame, err);
    case FRAME_DETACH:
        release_jobs(agent, link);
        if (frame->size)
            freeze_disk(agent);
        link_put(link, FRAME_DETACH, 0, NULL, 0);
        return 0;
    default:
        if (job)
            return job->link == link ? job_handle(job, frame, err) : 0;
        return frame->id ? handle_ended(agent, frame, err) : fail_frame(frame, err);
    }
}

static int serve(struct agent *agent, struct connection *connection, struct error *err)
{
    struct link *link = &connection->link;
    struct frame frame;
    int found = 0;

    if (link_read(link, err) < 0)
        return -1;
    while (!connection->broken && (found = link_next(link, &frame, err)) > 0) {
        struct error refusal;
        if (dispatch(agent, connection, &frame, &refusal) < 0)
            link_put_failure(link, frame.id, &refusal);
        connection->is_control = true;
    }
    return found < 0 ? -1 : 0;
}

/* Reaps orphans too. Returns whether more may be waiting. */
static bool reap(struct agent *agent)
{
    struct signalfd_siginfo info;
    int status;

    if (read(agent->child_signals, &info, sizeof(info)) < 0 && errno != EAGAIN)
        return false;
    for (int count = 0; count < REAP_BATCH; count++) {
        pid_t pid = waitpid(-1, &status, WNOHANG | __WALL);
        if (pid <= 0)
            return false;
        if (pid == agent->relay)
            agent->relay = 0;
        for (size_t i = 0; i < agent->job_count; i++) {
            struct job *job = agent->jobs[i];
            if (job->pid == pid && !job->reaped && !WIFSTOPPED(status)) {
                job->reaped = true;
                job->wait_status = status;
            }
        }
    }
    return true;
}

static void drop_connection(struct agent *agent, size_t index)
{
    struct connection *connection = agent->connections[index];

    release_jobs(agent, &connection->link);
    link_close(&connection->link);
    free(connection);
    agent->connections[index] = agent->connections[--agent->connection_count];
}

/* Answers go out before the slower work of tidying up. */
static void flush_and_tidy(struct agent *agent)
{
    struct error ignored;

    for (size_t i = agent->connection_count; i-- > 0;) {
        if (agent->connections[i]->broken || link_write(&agent->connections[i]->link, &ignored) < 0)
            drop_connection(agent, i);
    }
    for (size_t i = agent->job_count; i-- > 0;) {
        struct job *job = agent->jobs[i];
        if (job->link && job_is_over(job)) {
            group_release(&agent->groups, &job->group, job->id);
            job_free(job);
            agent->jobs[i] = agent->jobs[--agent->job_count];
        }
    }
}

static void advance_jobs(struct agent *agent, const struct pollfd *waits, size_t planned)
{
    static const struct pollfd no_events[JOB_WAITS];
    int64_t now = clock_now();

    for (size_t i = 0; i < agent->job_count; i++) {
        struct job *job = agent->jobs[i];
        job_advance(job, now, i < planned ? waits + i * JOB_WAITS : no_events);
    }
}

static void accept_connection(struct agent *agent)
{
    /* cppcheck-suppress nullPointer ; the peer's address may be left out */
    int socket = accept4(agent->listener, NULL, NULL, SOCK_NONBLOCK | SOCK_CLOEXEC);

    if (socket >= 0)
        agent_adopt(agent, socket);
}

int agent_step(struct agent *agent, struct error *err)
{
    static struct pollfd
        waits[WAIT_CONNECTIONS + AGENT_CONNECTIONS_MAX + AGENT_JOBS_MAX * JOB_WAITS];
    size_t connections = agent->connection_count;
    size_t jobs = agent->job_count;
    struct pollfd *job_waits = waits + WAIT_CONNECTIONS + connections;
    int64_t now = clock_now();
    int64_t wake = agent->has_zombies ? now : NO_DEADLINE;
    struct error ignored;

    waits[WAIT_LISTENER] = (struct pollfd){agent->listener, POLLIN, 0};
    waits[WAIT_CHILDREN] = (struct pollfd){agent->child_signals, POLLIN, 0};
    waits[WAIT_PORTS] = (struct pollfd){agent->ports.epoll, POLLIN, 0};
    for (size_t i = 0; i < connections; i++) {
        const struct link *link = &agent->connections[i]->link;
        short events = POLLIN | (fifo_size(&link->out) ? POLLOUT : 0);
        waits[WAIT_CONNECTIONS + i] = (struct pollfd){link->fd, events, 0};
    }
    for (size_t i = 0; i < jobs; i++) {
        int64_t due = job_plan(agent->jobs[i], now, job_waits + i * JOB_WAITS);
        wake = MIN(wake, due);
    }
    if (poll(waits, WAIT_CONNECTIONS + connections + jobs * JOB_WAITS, clock_poll_timeout(wake)) <
        0)
        return errno == EINTR || errno == ENOMEM ? 0 : fail_errno(err, "cannot wait");

    if (waits[WAIT_LISTENER].revents)
        accept_connection(agent);
    if (waits[WAIT_CHILDREN].revents || agent->has_zombies)
        agent->has_zombies = reap(agent);
    for (size_t i = 0; i < connections; i++) {
        if (waits[WAIT_CONNECTIONS + i].revents & ~POLLOUT &&
            serve(agent, agent->connections[i], &ignored) < 0)
            agent->connections[i]->broken = true;
    }
    if (waits[WAIT_PORTS].revents)
        guest_ports_advance(&agent->ports);
    advance_jobs(agent, job_waits, jobs);
    flush_and_tidy(agent);
    return 0;
}
