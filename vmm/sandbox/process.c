#include "vmm/sandbox/process.h"

#include <errno.h>
#include <poll.h>
#include <string.h>
#include <sys/eventfd.h>
#include <sys/ioctl.h>
#include <unistd.h>

#define PROCESS_ID 1

/* A guest that has been quiet for this long is pinged. */
/* The interval grows with the command's age, so that many idle VMs cost little. */
#define PING_INTERVAL_MIN (1 * SECOND)
#define PING_INTERVAL_MAX (30 * SECOND)
/* After the command ends, a child such as `>(tee log)` gets this long to finish writing. */
#define LINGER_TIME (250 * MILLISECOND)
/* After a limit, how long the guest gets to send its last output, and a reader to take it. */
#define DRAIN_TIME (5 * SECOND)
#define CPU_CHECK_MIN (10 * MILLISECOND)
/* Input is left unread while this much waits to be sent. */
#define UNSENT_MAX (64 * KIB)
/* More than input alone can queue. Past this, a guest that sends without reading gets no more pings
 * or credit. */
#define BACKLOG_MAX (UNSENT_MAX + 2 * FRAME_DATA_MAX)

enum {
    WAIT_LINK,
    WAIT_CANCEL,
    WAIT_INPUT,
    WAIT_RESIZE,
    WAIT_OUTPUTS,
    WAIT_COUNT = WAIT_OUTPUTS + 2
};

struct process {
    struct link *link;
    const struct process_spec *spec;
    struct process_outcome *outcome;
    struct agent_process agent;
    bool close_sent[2]; /* for an output whose reader has gone */

    struct input_stream input_stream;
    size_t input_sent; /* of `input_data` */

    bool pinged;
    bool abandoned; /* it was killed for a limit, and the guest never confirmed that */

    /* When each thing is next due, or NO_DEADLINE. */
    int64_t timeout_at;
    int64_t cpu_check_at;
    int64_t stop_at;
    int64_t give_up_at;
    int64_t silence_at;
};

void process_outcome_free(struct process_outcome *outcome)
{
    for (size_t i = 0; i < ARRAY_LEN(outcome->outputs); i++) {
        buffer_free(&outcome->outputs[i].bytes);
        output_stream_close(&outcome->output_streams[i]);
    }
}

static struct terminal_size window_size(const struct process_io *io)
{
    struct winsize size;

    if (io->window < 0 || ioctl(io->window, TIOCGWINSZ, &size) < 0 || size.ws_row == 0)
        return (struct terminal_size){24, 80};
    return (struct terminal_size){size.ws_row, size.ws_col};
}

static bool has_input(const struct process_io *io)
{
    return io->input >= 0 || io->input_size > 0;
}

int process_request(struct link *link, const struct process_spec *spec, struct error *err)
{
    const struct terminal_size size = window_size(&spec->io);
    const struct agent_command command = {.argv = spec->command,
                                          .env = spec->env,
                                          .workdir = spec->workdir,
                                          .user = spec->user,
                                          .terminal = spec->io.terminal ? &size : NULL,
                                          .make_workdir = spec->make_workdir,
                                          .merge_stderr = spec->io.merge_stderr,
                                          .has_input = has_input(&spec->io)};

    return agent_process_start(link, &(struct agent_process){.id = PROCESS_ID}, &command, err);
}

static int64_t after(int64_t time, int64_t span)
{
    return span > NO_DEADLINE - time ? NO_DEADLINE : time + span;
}

static void note_start(struct process *process)
{
    const struct process_spec *spec = process->spec;

    process->outcome->started_at = clock_now();
    if (!process->agent.stopping)
        process->timeout_at = after(process->outcome->started_at, spec->timeout);
    if (spec->on_start)
        spec->on_start(spec->context);
}

static void note_exit(struct process *process)
{
    struct process_outcome *outcome = process->outcome;

    outcome->exit_code = process->agent.exit_code;
    outcome->signal = process->agent.signal;
    outcome->oom_kills = process->agent.oom_kills;
    if (!process->agent.stopping) {
        outcome->ended_at = clock_now();
        process->timeout_at = process->cpu_check_at = NO_DEADLINE;
        process->stop_at = outcome->ended_at + LINGER_TIME;
    }
}

static void tap(const struct process *process, int stream, const void *data, size_t size)
{
    if (process->spec->tap && size > 0)
        process->spec->tap(process->spec->context, stream, data, size);
}

static int64_t next_ping(const struct process_outcome *outcome)
{
    const int64_t now = clock_now();
    const int64_t age = outcome->started_at ? now - outcome->started_at : 0;

    return now + MIN(MAX(age, PING_INTERVAL_MIN), PING_INTERVAL_MAX);
}

static int take_frame(struct process *process, const struct frame *frame, struct error *err)
{
    process->pinged = false;
    process->silence_at = next_ping(process->outcome);
    if (frame->type == FRAME_PONG)
        return 0;
    const int event = agent_process_take(&process->agent, frame, err);
    switch (event) {
    case AGENT_NO_EVENT:
        return 0;
    case AGENT_STARTED:
        note_start(process);
        return 0;
    case AGENT_STDOUT:
    case AGENT_STDERR:
        tap(process, STDOUT_FILENO + event - AGENT_STDOUT, frame->data, frame->size);
        return output_stream_put(&process->outcome->output_streams[event - AGENT_STDOUT],
                                 frame->data, frame->size, err);
    case AGENT_EXITED:
        note_exit(process);
        return 0;
    default:
        return -1;
    }
}

static int take_frames(struct process *process, struct error *err)
{
    struct frame frame;
    int found;

    while ((found = link_next(process->link, &frame, err)) > 0) {
        if (take_frame(process, &frame, err) < 0)
            return -1;
    }
    return found;
}

/* Kills the process. After STOP the guest needs no credit, so a slow reader cannot delay it. */
static int stop(struct process *process, enum process_limit limit, int64_t now, struct error *err)
{
    int64_t allowed = process->spec->silence_max;

    if (limit != LIMIT_NONE) {
        process->outcome->limit = limit;
        process->outcome->ended_at = now;
        allowed = MIN(allowed, DRAIN_TIME);
    }
    process->timeout_at = process->cpu_check_at = process->stop_at = NO_DEADLINE;
    process->give_up_at = now + allowed;
    return agent_process_stop(process->link, &process->agent, err);
}

/* The next check is at the earliest time at which the limit could have been reached. */
static int check_cpu_time(struct process *process, int64_t now, struct error *err)
{
    const struct process_spec *spec = process->spec;
    int64_t left = spec->cpu_time - spec->cpu_used(spec->context);

    if (left <= 0)
        return stop(process, LIMIT_CPU_TIME, now, err);
    process->cpu_check_at = now + MAX(left / (spec->cpus + 1), CPU_CHECK_MIN);
    return 0;
}

static int enforce_deadlines(struct process *process, struct error *err)
{
    int64_t now = clock_now();

    if (now >= process->give_up_at || (now >= process->silence_at && process->pinged)) {
        process->abandoned = true;
        return process->outcome->limit != LIMIT_NONE ? 0 : fail_unresponsive(err);
    }
    if (now >= process->timeout_at)
        return stop(process, LIMIT_TIMEOUT, now, err);
    if (now >= process->stop_at)
        return stop(process, LIMIT_NONE, now, err);
    if (now >= process->cpu_check_at)
        return check_cpu_time(process, now, err);
    if (now < process->silence_at)
        return 0;
    process->pinged = true;
    process->silence_at = now + process->spec->silence_max;
    if (fifo_size(&process->link->out) > BACKLOG_MAX)
        return 0;
    return link_put(process->link, FRAME_PING, 0, NULL, 0, err);
}

static bool wants_input(const struct process *process)
{
    return !process->agent.exited && !process->agent.stopping &&
           agent_process_input_room(&process->agent) > 0 &&
           fifo_size(&process->link->out) < UNSENT_MAX;
}

static int send_input(struct process *process, struct error *err)
{
    const struct process_io *io = &process->spec->io;
    size_t size = agent_process_input_room(&process->agent);
    char *payload = link_reserve(process->link, size, err);

    if (!payload)
        return -1;
    if (io->input < 0) {
        size = MIN(size, io->input_size - process->input_sent);
        memcpy(payload, io->input_data + process->input_sent, size);
        process->input_sent += size;
    } else {
        ssize_t count = input_stream_read(&process->input_stream, payload, size);
        if (count < 0 && (errno == EAGAIN || errno == EINTR))
            return 0;
        /* nohup leaves a stdin that cannot be read, and so does a terminal that has hung up. */
        if (count < 0 && errno != EBADF && errno != EIO)
            return fail_errno(err, "cannot read the command's input");
        size = (size_t)MAX(count, 0);
    }
    tap(process, STDIN_FILENO, payload, size);
    agent_process_commit_input(process->link, &process->agent, size);
    return 0;
}

static int send_size(struct process *process, struct error *err)
{
    eventfd_t count;

    eventfd_read(process->spec->io.resized, &count);
    return agent_process_resize(process->link, &process->agent, window_size(&process->spec->io),
                                err);
}

/* Writes what the reader of stdout (0) or stderr (1) will take, and tells the guest. */
static int pass_output(struct process *process, size_t index, struct error *err)
{
    struct output_stream *output = &process->outcome->output_streams[index];

    if (output_stream_write(output, err) < 0)
        return -1;
    if (output->broken && !process->close_sent[index]) {
        process->close_sent[index] = true;
        return agent_process_close_output(process->link, &process->agent, index, err);
    }
    if (fifo_size(&process->link->out) > BACKLOG_MAX)
        return 0;
    return agent_process_give_credit(process->link, &process->agent, index,
                                     fifo_size(&output->pending), err);
}

/* Returns whether any output is waiting for its reader. */
static bool plan_outputs(const struct process_outcome *outcome, struct pollfd waits[WAIT_COUNT])
{
    bool any = false;

    for (size_t i = 0; i < ARRAY_LEN(outcome->output_streams); i++) {
        const struct output_stream *output = &outcome->output_streams[i];
        bool waiting = !output->broken && fifo_size(&output->pending) > 0;
        waits[WAIT_OUTPUTS + i] = (struct pollfd){waiting ? output->fd : -1, POLLOUT, 0};
        any |= waiting;
    }
    return any;
}

/* Returns how many descriptors are ready. */
static int await(struct pollfd waits[WAIT_COUNT], int cancel, int64_t deadline, struct error *err)
{
    waits[WAIT_CANCEL] = (struct pollfd){cancel, POLLIN, 0};
    int ready = (int)TEMP_FAILURE_RETRY(poll(waits, WAIT_COUNT, clock_poll_timeout(deadline)));
    if (ready < 0)
        return fail_errno(err, "cannot wait for the guest");
    return waits[WAIT_CANCEL].revents ? fail_interrupted(err) : ready;
}

static int step(struct process *process, struct error *err)
{
    const struct process_io *io = &process->spec->io;
    struct link *link = process->link;
    struct pollfd waits[WAIT_COUNT];

    if (link_write(link, err) < 0)
        return -1;
    bool from_memory = wants_input(process) && io->input < 0;
    int64_t wake = MIN(MIN(process->timeout_at, process->cpu_check_at),
                       MIN(MIN(process->stop_at, process->give_up_at), process->silence_at));
    waits[WAIT_LINK] = (struct pollfd){link->fd, POLLIN | (fifo_size(&link->out) ? POLLOUT : 0), 0};
    waits[WAIT_INPUT] = (struct pollfd){wants_input(process) ? io->input : -1, POLLIN, 0};
    waits[WAIT_RESIZE] = (struct pollfd){io->resized, POLLIN, 0};
    plan_outputs(process->outcome, waits);
    if (await(waits, link->cancel, from_memory ? clock_now() : wake, err) < 0)
        return -1;

    if (waits[WAIT_LINK].revents & ~POLLOUT &&
        (link_read(link, err) < 0 || take_frames(process, err) < 0))
        return -1;
    if (((from_memory || waits[WAIT_INPUT].revents) && send_input(process, err) < 0) ||
        (waits[WAIT_RESIZE].revents && send_size(process, err) < 0) ||
        pass_output(process, 0, err) < 0 || pass_output(process, 1, err) < 0)
        return -1;
    return 0;
}

static bool is_over(const struct process *process)
{
    return process->abandoned || agent_process_is_over(&process->agent);
}

int process_follow(struct link *link, const struct process_spec *spec,
                   struct process_outcome *outcome, struct error *err)
{
    int64_t now = clock_now();
    struct process process = {
        .link = link,
        .spec = spec,
        .outcome = outcome,
        .input_stream = INPUT_STREAM_FROM(spec->io.input),
        .agent = {.id = PROCESS_ID, .input_ended = !has_input(&spec->io)},
        /* This applies if the guest never reports the start. Otherwise note_start() resets it. */
        .timeout_at = after(now + spec->silence_max, spec->timeout),
        .cpu_check_at = spec->cpu_time ? now : NO_DEADLINE,
        .stop_at = NO_DEADLINE,
        .give_up_at = NO_DEADLINE,
        .silence_at = now + PING_INTERVAL_MIN,
    };

    for (size_t i = 0; i < ARRAY_LEN(outcome->outputs); i++) {
        outcome->output_streams[i] = (struct output_stream){.fd = spec->io.outputs[i],
                                                            .limit = spec->io.max_output,
                                                            .capture = &outcome->outputs[i]};
    }
    int status = take_frames(&process, err);
    while (status == 0 && !is_over(&process)) {
        status = step(&process, err);
        if (status == 0 && !is_over(&process))
            status = enforce_deadlines(&process, err);
    }
    input_stream_close(&process.input_stream);
    return status;
}

int process_deliver(struct process_outcome *outcome, int cancel, struct error *err)
{
    struct pollfd waits[WAIT_COUNT] = {
        [WAIT_LINK].fd = -1, [WAIT_INPUT].fd = -1, [WAIT_RESIZE].fd = -1};
    bool ended_normally = outcome->ended_at && outcome->limit == LIMIT_NONE;
    int ready = 1;

    while (ready > 0 && plan_outputs(outcome, waits)) {
        ready = await(waits, cancel, ended_normally ? NO_DEADLINE : clock_now() + DRAIN_TIME, err);
        for (size_t i = 0; ready > 0 && i < ARRAY_LEN(outcome->output_streams); i++) {
            if (output_stream_write(&outcome->output_streams[i], err) < 0)
                ready = -1;
        }
    }
    return ready < 0 ? -1 : 0;
}
