#include "vmm/sandbox/process.h"

#include <errno.h>
#include <poll.h>
#include <signal.h>
#include <string.h>
#include <sys/eventfd.h>
#include <sys/ioctl.h>
#include <unistd.h>

#include "vmm/base/memory.h"
#include "vmm/protocol/agent_process.h"
#include "vmm/sandbox/client.h"
#include "vmm/sandbox/result.h"
#include "vmm/sandbox/spec.h"
#include "vmm/sandbox/stream_digest.h"

/* After a limit or a failure, how long a reader gets to take the last output. */
#define DRAIN_TIME (5 * SECOND)
/* More than a supervisor may send without credit. */
#define PENDING_MAX (4 * (STREAM_WINDOW + STREAM_TAIL_MAX))

enum {
    WAIT_OUTPUT_LINK,
    WAIT_INPUT_LINK,
    WAIT_CANCEL,
    WAIT_INPUT,
    WAIT_RESIZE,
    WAIT_OUTPUTS,
    WAIT_COUNT = WAIT_OUTPUTS + 2
};

struct process {
    struct process_io io;
    struct stream_digest *digests;
    struct attachment attachment;
    bool close_sent[2]; /* for an output whose reader has gone */

    /* stdin has a connection of its own, so that a command that does not read blocks only that. */
    struct link input;
    size_t input_sent; /* of `input_data` */
    bool input_ended;
};

static void process_free(struct process **freed)
{
    SCOPED_FREE struct process *process = TAKE(*freed);

    if (!process)
        return;
    attachment_close(&process->attachment);
    link_close(&process->input);
}

void process_outcome_free(struct process_outcome *outcome)
{
    process_free(&outcome->running);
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

int process_start(const struct sandbox_client *client, json_object *request,
                  const struct process_io *io, struct stream_digest *digests,
                  struct sandbox_result *result, struct error *err)
{
    struct process_outcome *outcome = &result->process;
    struct process *process = outcome->running = memory_new(1, sizeof(*process));
    const struct terminal_size size = window_size(io);

    *process = (struct process){*io, digests, ATTACHMENT_NONE, .input.fd = -1,
                                .input_ended = io->input < 0 && io->input_size == 0};
    for (size_t i = 0; i < ARRAY_LEN(outcome->outputs); i++) {
        outcome->output_streams[i] = (struct output_stream){
            .fd = io->outputs[i], .limit = io->max_output, .capture = &outcome->outputs[i]};
    }
    json_set(request, "terminal", terminal_size_json(io->terminal ? &size : NULL));
    json_set_flag(request, "merge_stderr", io->merge_stderr);
    json_set_flag(request, "input", !process->input_ended);
    if (attachment_open(&process->attachment, client, "exec", request, err) < 0)
        return -1;
    outcome->started_at = spec_number(process->attachment.answer, "started");
    if (process->input_ended)
        return 0;

    json_object *target = json_new_object();
    json_set_int(target, "process", spec_number(process->attachment.answer, "process"));
    /* If the sandbox has just ended, the other connection says why. */
    process->input_ended = client_dial(client, &process->input, "input", target, err) < 0;
    return process->input_ended && err->code != ERROR_SESSION_ENDED ? -1 : 0;
}

static void hash(const struct process *process, size_t stream, const void *data, size_t size)
{
    if (process->digests)
        stream_digest_add(&process->digests[stream], data, size);
}

static int send_input(struct process *process, struct error *err)
{
    const struct process_io *io = &process->io;
    char *payload = link_reserve(&process->input, FRAME_DATA_MAX);
    size_t size = MIN(FRAME_DATA_MAX, io->input_size - process->input_sent);

    if (io->input < 0) {
        memcpy(payload, io->input_data + process->input_sent, size);
        process->input_sent += size;
    } else {
        const ssize_t count = input_stream_read(io->input, payload, FRAME_DATA_MAX);
        if (count < 0 && (errno == EAGAIN || errno == EINTR))
            return 0;
        /* nohup leaves a stdin that cannot be read, and so does a terminal that has hung up. */
        if (count < 0 && errno != EBADF && errno != EIO)
            return fail_errno(err, "cannot read the command's input");
        size = (size_t)MAX(count, 0);
    }
    hash(process, STDIN_FILENO, payload, size);
    link_commit(&process->input, FRAME_STDIN, 0, size);
    process->input_ended = size == 0;
    return 0;
}

/* The supervisor closes the input connection once the command has ended. Any other refusal means
 * that the command would wait for input that never comes. */
static int check_input(struct process *process, struct error *err)
{
    struct frame frame;
    int found = link_read(&process->input, err) < 0 ? control_fail_link(err) : 1;

    while (found > 0)
        found = control_next(&process->input, &frame, err);
    if (found == 0)
        return 0;
    link_close(&process->input);
    process->input_ended = true;
    return err->code == ERROR_NOT_FOUND || err->code == ERROR_SESSION_ENDED ? 0 : -1;
}

static void send_size(struct process *process)
{
    const struct terminal_size size = window_size(&process->io);
    eventfd_t count;

    eventfd_read(process->io.resized, &count);
    link_put(&process->attachment.link, FRAME_RESIZE, 0, &size, sizeof(size));
}

static int take_output(struct process *process, struct process_outcome *outcome, struct error *err)
{
    struct frame frame;
    int event;

    while ((event = attachment_take(&process->attachment, &frame, err)) > 0 &&
           event != ATTACHMENT_ENDED) {
        const size_t index = event != ATTACHMENT_STDOUT;
        struct output_stream *output = &outcome->output_streams[index];

        if (fifo_size(&output->pending) > PENDING_MAX)
            return fail(err, ERROR_HOST_ERROR, "the sandbox's supervisor broke the protocol");
        hash(process, STDOUT_FILENO + index, frame.data, frame.size);
        if (process->io.tail)
            output_tail_add(process->io.tail, index, frame.data, frame.size);
        if (process->io.listener)
            process->io.listener->hear(process->io.listener, frame.data, frame.size);
        const size_t before = output->capture->bytes.size;
        struct output_budget *budget = process->io.budget;
        if (output_stream_put(output, frame.data, frame.size, err) < 0 ||
            (budget && budget->hold(budget, output->capture->bytes.size - before, err) < 0))
            return -1;
    }
    return MIN(event, 0);
}

/* Writes what the reader of stdout (0) or stderr (1) will take, and tells the supervisor. */
static int pass_output(struct process *process, struct output_stream *output, size_t index,
                       struct error *err)
{
    const uint32_t type = FRAME_STDOUT + (uint32_t)index;

    if (output_stream_write(output, err) < 0)
        return -1;
    if (output->broken && !process->close_sent[index]) {
        process->close_sent[index] = true;
        link_put(&process->attachment.link, FRAME_CLOSE, 0, &type, sizeof(type));
    }
    attachment_give_credit(&process->attachment, index, fifo_size(&output->pending));
    return 0;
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
        return fail_errno(err, "cannot wait for the command");
    return waits[WAIT_CANCEL].revents ? fail_interrupted(err) : ready;
}

static int step(struct process *process, struct process_outcome *outcome, struct error *err)
{
    struct link *link = &process->attachment.link;
    struct pollfd waits[WAIT_COUNT];

    for (size_t i = 0; i < ARRAY_LEN(outcome->output_streams); i++) {
        if (pass_output(process, &outcome->output_streams[i], i, err) < 0)
            return -1;
    }
    waits[WAIT_OUTPUT_LINK] = control_send_queued(link);
    waits[WAIT_INPUT_LINK] = control_send_queued(&process->input);
    const bool wants_input = !process->input_ended && fifo_size(&process->input.out) == 0;
    const bool from_memory = wants_input && process->io.input < 0;
    waits[WAIT_INPUT] = (struct pollfd){wants_input ? process->io.input : -1, POLLIN, 0};
    waits[WAIT_RESIZE] = (struct pollfd){process->io.resized, POLLIN, 0};
    plan_outputs(outcome, waits);
    if (await(waits, link->cancel, from_memory ? clock_now() : NO_DEADLINE, err) < 0)
        return -1;

    /* When the sandbox ends, both connections fail. The output comes first. */
    if (((from_memory || waits[WAIT_INPUT].revents) && send_input(process, err) < 0) ||
        (waits[WAIT_INPUT_LINK].revents & ~POLLOUT && !waits[WAIT_OUTPUT_LINK].revents &&
         check_input(process, err) < 0))
        return -1;
    if (waits[WAIT_RESIZE].revents)
        send_size(process);
    if (waits[WAIT_OUTPUT_LINK].revents & ~POLLOUT && link_read(link, err) < 0)
        return control_fail_link(err);
    return take_output(process, outcome, err);
}

void process_read_usage(struct sandbox_result *result, json_object *report)
{
    json_object *denials = json_get(report, "denials", json_type_array);

    result->usage.cpu_time = spec_number(report, "cpu_time");
    result->usage.max_memory = (uint64_t)spec_number(report, "max_memory");
    for (size_t i = 0; i < json_length(denials); i++) {
        json_object *denial = json_object_array_get_idx(denials, i);
        if (!json_get_text(denial, "target") || !json_get_text(denial, "reason"))
            continue;
        result->denials = result->denials ? result->denials : json_new_array();
        json_append(result->denials, json_object_get(denial));
    }
}

static void read_exit(struct sandbox_result *result, json_object *exit)
{
    struct process_outcome *outcome = &result->process;
    const char *limit = json_get_text(exit, "limit");
    struct error egress_error;

    outcome->ended_at = MAX(spec_number(exit, "ended"), 1);
    outcome->exit_code = (int)MIN(spec_number(exit, "exit_code"), UINT8_MAX);
    outcome->signal = (int)MIN(spec_number(exit, "signal"), NSIG - 1);
    outcome->oom_kills = spec_number(exit, "oom_kills");
    if (limit)
        outcome->limit = !strcmp(limit, "cpu_time") ? LIMIT_CPU_TIME : LIMIT_TIMEOUT;
    result->status = limit                                  ? STATUS_TIMED_OUT
                     : json_get_flag(exit, "out_of_memory") ? STATUS_OUT_OF_MEMORY
                     : outcome->signal                      ? STATUS_SIGNALED
                                                            : STATUS_EXITED;
    process_read_usage(result, exit);
    /* If egress ended early the run fails, but its output files are still copied back. */
    if (control_error_read(spec_part(exit, "egress_error"), &egress_error))
        sandbox_result_fail(result, STATUS_ERROR, &egress_error);
}

int process_follow(struct sandbox_result *result, struct error *err)
{
    SCOPED(process_free) struct process *process = TAKE(result->process.running);
    int status = take_output(process, &result->process, err);

    while (status == 0 && !process->attachment.exit)
        status = step(process, &result->process, err);
    if (status == 0)
        read_exit(result, process->attachment.exit);
    return status;
}

void process_fail(struct sandbox_result *result, int status, const struct error *err)
{
    const bool not_started =
        !result->process.started_at &&
        (err->code == ERROR_COMMAND_NOT_FOUND || err->code == ERROR_NOT_EXECUTABLE ||
         err->code == ERROR_BAD_WORKDIR || err->code == ERROR_BAD_USER);

    sandbox_result_fail(result, not_started ? STATUS_SPAWN_FAILED : (enum sandbox_status)status,
                        err);
}

int process_deliver(struct process_outcome *outcome, int cancel, struct error *err)
{
    const bool ended_normally = outcome->ended_at && outcome->limit == LIMIT_NONE;
    struct pollfd waits[WAIT_COUNT];
    int ready = 1;

    for (size_t i = 0; i < WAIT_COUNT; i++)
        waits[i] = (struct pollfd){.fd = -1};
    while (ready > 0 && plan_outputs(outcome, waits)) {
        ready = await(waits, cancel, ended_normally ? NO_DEADLINE : clock_now() + DRAIN_TIME, err);
        for (size_t i = 0; ready > 0 && i < ARRAY_LEN(outcome->output_streams); i++) {
            if (output_stream_write(&outcome->output_streams[i], err) < 0)
                ready = -1;
        }
    }
    return ready < 0 ? -1 : 0;
}
