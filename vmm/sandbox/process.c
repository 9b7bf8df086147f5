#include "vmm/sandbox/process.h"

#include <errno.h>
#include <poll.h>
#include <signal.h>
#include <string.h>
#include <sys/eventfd.h>
#include <sys/ioctl.h>
#include <unistd.h>

#include "vmm/base/json_list.h"

#define PROCESS_ID 1

/* A guest that has been quiet for this long is asked whether it is still there. */
/* A command is asked less often as it gets older, so that many idle VMs cost little. */
#define PING_INTERVAL_MIN (1 * SECOND)
#define PING_INTERVAL_MAX (30 * SECOND)
/* After the command ends, a child such as `>(tee log)` gets this long to finish writing. */
#define LINGER_TIME (250 * MILLISECOND)
/* After a limit, how long the guest gets to send its last output, and a reader to take it. */
#define PARTING_TIME (5 * SECOND)
#define CPU_CHECK_MIN (10 * MILLISECOND)
/* Input is left unread while this much waits to be sent. */
#define UNSENT_MAX (64 * KIB)
/* More than input accounts for. A guest that talks without reading gets nothing more queued. */
#define BACKLOG_MAX (UNSENT_MAX + 2 * FRAME_DATA_MAX)

enum {
    WAIT_LINK,
    WAIT_CANCEL,
    WAIT_INPUT,
    WAIT_RESIZE,
    WAIT_OUTPUTS,
    WAIT_COUNT = WAIT_OUTPUTS + 2
};

struct stream {
    struct output_stream *output;
    size_t credit; /* what the guest may still send */
    bool ended;
    bool close_sent;
};

struct process {
    struct link *link;
    const struct process_spec *spec;
    struct process_outcome *outcome;
    struct stream streams[2];

    struct input_stream input_stream;
    size_t input_credit;
    size_t input_sent; /* of `input_data` */
    bool input_ended;

    bool exited;
    bool stopping;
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

json_object *process_terminal(struct terminal_size size)
{
    json_object *terminal = json_new_object();

    json_set_int(terminal, "rows", size.rows);
    json_set_int(terminal, "columns", size.columns);
    return terminal;
}

int process_request(struct link *link, const struct process_spec *spec, struct error *err)
{
    SCOPED_JSON json_object *request = json_new_object();

    json_set(request, "command", json_new_text_array(spec->command));
    json_set(request, "env", json_new_text_array(spec->env));
    json_set_text(request, "workdir", spec->workdir);
    json_set_flag(request, "make_workdir", spec->make_workdir);
    json_set_text(request, "user", spec->user);
    json_set_flag(request, "merge_stderr", spec->io.merge_stderr);
    if (spec->io.terminal)
        json_set(request, "terminal", process_terminal(window_size(&spec->io)));
    if (link_put_json(link, FRAME_START, PROCESS_ID, request, err) < 0)
        return -1;
    return has_input(&spec->io) ? 0 : link_put(link, FRAME_STDIN, PROCESS_ID, NULL, 0, err);
}

static int64_t after(int64_t time, int64_t span)
{
    return span > NO_DEADLINE - time ? NO_DEADLINE : time + span;
}

static int take_start(struct process *process, const struct frame *frame, struct error *err)
{
    const struct process_spec *spec = process->spec;

    if (frame->type != FRAME_STARTED)
        return fail_frame(frame, err);
    process->outcome->started_at = clock_now();
    if (!process->stopping)
        process->timeout_at = after(process->outcome->started_at, spec->timeout);
    if (spec->on_start)
        spec->on_start(spec->context);
    return 0;
}

static void tap(const struct process *process, uint32_t type, const void *data, size_t size)
{
    if (process->spec->tap && size > 0)
        process->spec->tap(process->spec->context, (int)(type - FRAME_STDIN), data, size);
}

static int take_output(struct process *process, const struct frame *frame, struct error *err)
{
    struct stream *stream = &process->streams[frame->type - FRAME_STDOUT];

    if (stream->ended || frame->size > stream->credit)
        return fail_protocol(err, "output came without credit");
    stream->credit -= frame->size;
    stream->ended = frame->size == 0;
    tap(process, frame->type, frame->data, frame->size);
    return stream->ended ? 0 : output_stream_put(stream->output, frame->data, frame->size, err);
}

int process_read_credit(const struct frame *frame, size_t *input_credit, struct error *err)
{
    struct credit credit;

    if (frame_copy(frame, &credit, sizeof(credit), err) < 0)
        return -1;
    if (credit.stream != FRAME_STDIN || credit.bytes > STREAM_WINDOW - *input_credit)
        return fail_protocol(err, "it gave more credit than was used");
    *input_credit += credit.bytes;
    return 0;
}

int process_read_exit(json_object *claim, struct process_outcome *outcome, struct error *err)
{
    int64_t number;

    if (!json_get_int(claim, "oom_kills", 0, INT32_MAX, &outcome->oom_kills))
        return fail_protocol(err, "an exit status is malformed");
    if (json_get_int(claim, "signal", 1, NSIG - 1, &number))
        outcome->signal = (int)number;
    else if (json_get_int(claim, "exit_code", 0, UINT8_MAX, &number))
        outcome->exit_code = (int)number;
    else
        return fail_protocol(err, "an exit status is malformed");
    return 0;
}

static int take_exit(struct process *process, const struct frame *frame, struct error *err)
{
    struct process_outcome *outcome = process->outcome;
    SCOPED_JSON json_object *claim = frame_json(frame, err);

    if (process->exited)
        return fail_protocol(err, "a frame is out of place");
    if (process_read_exit(claim, outcome, err) < 0)
        return -1;
    process->exited = true;
    if (!process->stopping) {
        outcome->ended_at = clock_now();
        process->timeout_at = process->cpu_check_at = NO_DEADLINE;
        process->stop_at = outcome->ended_at + LINGER_TIME;
    }
    return 0;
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
    if (frame->id != PROCESS_ID)
        return fail_protocol(err, "a frame is for an unknown process");
    if (!process->outcome->started_at)
        return take_start(process, frame, err);
    switch (frame->type) {
    case FRAME_STDOUT:
    case FRAME_STDERR:
        return take_output(process, frame, err);
    case FRAME_CREDIT:
        return process_read_credit(frame, &process->input_credit, err);
    case FRAME_EXITED:
        return take_exit(process, frame, err);
    default:
        return fail_protocol(err, "a frame is out of place");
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

/* From here the guest needs no more credit, so its time to finish does not depend on a reader. */
static int stop(struct process *process, enum process_limit limit, int64_t now, struct error *err)
{
    int64_t allowed = process->spec->silence_max;

    if (limit != LIMIT_NONE) {
        process->outcome->limit = limit;
        process->outcome->ended_at = now;
        allowed = MIN(allowed, PARTING_TIME);
    }
    process->stopping = true;
    process->timeout_at = process->cpu_check_at = process->stop_at = NO_DEADLINE;
    process->give_up_at = now + allowed;
    for (size_t i = 0; i < ARRAY_LEN(process->streams); i++)
        process->streams[i].credit += STREAM_TAIL_MAX;
    return link_put(process->link, FRAME_STOP, PROCESS_ID, NULL, 0, err);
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

static int keep_deadlines(struct process *process, struct error *err)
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
    return !process->input_ended && !process->exited && !process->stopping &&
           process->input_credit > 0 && fifo_size(&process->link->out) < UNSENT_MAX;
}

static int send_input(struct process *process, struct error *err)
{
    const struct process_io *io = &process->spec->io;
    size_t size = MIN(process->input_credit, FRAME_DATA_MAX);
    char *room = link_reserve(process->link, size, err);

    if (!room)
        return -1;
    if (io->input < 0) {
        size = MIN(size, io->input_size - process->input_sent);
        memcpy(room, io->input_data + process->input_sent, size);
        process->input_sent += size;
    } else {
        ssize_t count = input_stream_read(&process->input_stream, room, size);
        if (count < 0 && (errno == EAGAIN || errno == EINTR))
            return 0;
        /* nohup leaves a stdin that cannot be read, and so does a terminal that has hung up. */
        if (count < 0 && errno != EBADF && errno != EIO)
            return fail_errno(err, "cannot read the command's input");
        size = (size_t)MAX(count, 0);
    }
    tap(process, FRAME_STDIN, room, size);
    link_commit(process->link, FRAME_STDIN, PROCESS_ID, size);
    process->input_credit -= size;
    process->input_ended = size == 0;
    return 0;
}

static int send_size(struct process *process, struct error *err)
{
    eventfd_t count;

    eventfd_read(process->spec->io.resized, &count);
    struct terminal_size size = window_size(&process->spec->io);
    return link_put(process->link, FRAME_RESIZE, PROCESS_ID, &size, sizeof(size), err);
}

/* Writes what the reader will take, and tells the guest. */
static int pass_output(struct process *process, uint32_t type, struct error *err)
{
    struct stream *stream = &process->streams[type - FRAME_STDOUT];

    if (output_stream_write(stream->output, err) < 0)
        return -1;
    if (stream->output->broken && !stream->close_sent) {
        stream->close_sent = true;
        return link_put(process->link, FRAME_CLOSE, PROCESS_ID, &type, sizeof(type), err);
    }
    if (process->stopping || stream->output->passed < STREAM_WINDOW / 4 ||
        fifo_size(&process->link->out) > BACKLOG_MAX)
        return 0;
    struct credit credit = {type, (uint32_t)stream->output->passed};
    stream->credit += credit.bytes;
    stream->output->passed = 0;
    return link_put(process->link, FRAME_CREDIT, PROCESS_ID, &credit, sizeof(credit), err);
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
        pass_output(process, FRAME_STDOUT, err) < 0 || pass_output(process, FRAME_STDERR, err) < 0)
        return -1;
    return 0;
}

static bool is_over(const struct process *process)
{
    return process->abandoned ||
           (process->exited && process->streams[0].ended && process->streams[1].ended);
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
        .input_credit = STREAM_WINDOW,
        .input_ended = !has_input(&spec->io),
        /* This holds for a guest that never says that the command has started. */
        .timeout_at = after(now + spec->silence_max, spec->timeout),
        .cpu_check_at = spec->cpu_time ? now : NO_DEADLINE,
        .stop_at = NO_DEADLINE,
        .give_up_at = NO_DEADLINE,
        .silence_at = now + PING_INTERVAL_MIN,
    };

    for (size_t i = 0; i < ARRAY_LEN(process.streams); i++) {
        outcome->output_streams[i] = (struct output_stream){.fd = spec->io.outputs[i],
                                                            .limit = spec->io.max_output,
                                                            .capture = &outcome->outputs[i]};
        process.streams[i] =
            (struct stream){.output = &outcome->output_streams[i], .credit = STREAM_WINDOW};
    }
    int status = take_frames(&process, err);
    while (status == 0 && !is_over(&process)) {
        status = step(&process, err);
        if (status == 0 && !is_over(&process))
            status = keep_deadlines(&process, err);
    }
    input_stream_close(&process.input_stream);
    return status;
}

int process_deliver(struct process_outcome *outcome, int cancel, struct error *err)
{
    struct pollfd waits[WAIT_COUNT] = {
        [WAIT_LINK].fd = -1, [WAIT_INPUT].fd = -1, [WAIT_RESIZE].fd = -1};
    bool orderly = outcome->ended_at && outcome->limit == LIMIT_NONE;
    int ready = 1;

    while (ready > 0 && plan_outputs(outcome, waits)) {
        ready = await(waits, cancel, orderly ? NO_DEADLINE : clock_now() + PARTING_TIME, err);
        for (size_t i = 0; ready > 0 && i < ARRAY_LEN(outcome->output_streams); i++) {
            if (output_stream_write(&outcome->output_streams[i], err) < 0)
                ready = -1;
        }
    }
    return ready < 0 ? -1 : 0;
}
