#include "vmm/protocol/agent_process.h"

#include <signal.h>
#include <string.h>

#include "vmm/base/json_list.h"

/* Less credit than this is not worth a frame. */
#define CREDIT_MIN (STREAM_WINDOW / 4)

static int take_start(struct agent_process *process, const struct frame *frame, struct error *err)
{
    uint32_t pid;

    if (frame->type != FRAME_STARTED) {
        frame_reject(frame, err);
        return frame->type == FRAME_FAILED ? AGENT_NOT_STARTED : -1;
    }
    if (frame_copy(frame, &pid, sizeof(pid), err) < 0)
        return -1;
    if (pid == 0 || pid > INT32_MAX)
        return fail_protocol(err, "a process id is out of range");
    process->pid = pid;
    process->started = true;
    return AGENT_STARTED;
}

static int take_output(struct agent_process *process, const struct frame *frame, struct error *err)
{
    struct agent_output *output = &process->outputs[frame->type - FRAME_STDOUT];
    const size_t window = STREAM_WINDOW + (process->stopping ? STREAM_TAIL_MAX : 0);

    if (output->ended || frame->size > window - output->owed)
        return fail_protocol(err, "output came without credit");
    output->ended = frame->size == 0;
    output->owed += frame->size;
    output->left -= output->ended ? output->left : MIN(output->left, frame->size);
    if (output->ended)
        return AGENT_NO_EVENT;
    return frame->type == FRAME_STDOUT ? AGENT_STDOUT : AGENT_STDERR;
}

static int take_credit(struct agent_process *process, const struct frame *frame, struct error *err)
{
    struct credit credit;

    if (frame_copy(frame, &credit, sizeof(credit), err) < 0)
        return -1;
    if (credit.stream != FRAME_STDIN || credit.bytes > process->input_unread)
        return fail_protocol(err, "it gave more credit than was used");
    process->input_unread -= credit.bytes;
    return AGENT_NO_EVENT;
}

static int take_exit(struct agent_process *process, const struct frame *frame, struct error *err)
{
    static const char *const left_keys[] = {"stdout_left", "stderr_left"};
    SCOPED_JSON json_object *claim = frame_json(frame, err);
    int64_t number;

    if (process->exited)
        return fail_protocol(err, "a frame is out of place");
    if (!json_get_int(claim, "oom_kills", 0, INT32_MAX, &process->oom_kills))
        return fail_protocol(err, "an exit status is malformed");
    if (json_get_int(claim, "signal", 1, NSIG - 1, &number))
        process->signal = (int)number;
    else if (json_get_int(claim, "exit_code", 0, UINT8_MAX, &number))
        process->exit_code = (int)number;
    else
        return fail_protocol(err, "an exit status is malformed");
    for (size_t i = 0; i < ARRAY_LEN(left_keys); i++) {
        if (!process->outputs[i].ended && json_get_int(claim, left_keys[i], 0, INT32_MAX, &number))
            process->outputs[i].left = (size_t)number;
    }
    process->exited = true;
    return AGENT_EXITED;
}

int agent_process_take(struct agent_process *process, const struct frame *frame, struct error *err)
{
    if (frame->id != process->id)
        return fail_protocol(err, "a frame is for an unknown process");
    if (!process->started)
        return take_start(process, frame, err);
    switch (frame->type) {
    case FRAME_STDOUT:
    case FRAME_STDERR:
        return take_output(process, frame, err);
    case FRAME_CREDIT:
        return take_credit(process, frame, err);
    case FRAME_EXITED:
        return take_exit(process, frame, err);
    default:
        return fail_protocol(err, "a frame is out of place");
    }
}

int agent_process_await(struct link *link, struct agent_process *process, struct frame *frame,
                        struct error *err)
{
    int event = AGENT_NO_EVENT;

    while (event == AGENT_NO_EVENT) {
        /* Check the deadline here too: the link checks it only when it has to wait. */
        if (clock_now() >= link->deadline)
            return fail_unresponsive(err);
        agent_process_give_credit(link, process, 0, 0);
        agent_process_give_credit(link, process, 1, 0);
        if (link_receive(link, frame, err) < 0)
            return -1;
        if (frame->id == process->id)
            event = agent_process_take(process, frame, err);
    }
    return event == AGENT_NOT_STARTED ? -1 : event;
}

bool agent_process_is_over(const struct agent_process *process)
{
    return process->exited && process->outputs[0].ended && process->outputs[1].ended;
}

json_object *terminal_size_json(const struct terminal_size *size)
{
    if (!size)
        return NULL;
    json_object *terminal = json_new_object();
    json_set_int(terminal, "rows", size->rows);
    json_set_int(terminal, "columns", size->columns);
    return terminal;
}

int agent_process_start(struct link *link, struct agent_process *process,
                        const struct agent_command *command, struct error *err)
{
    SCOPED_JSON json_object *request = json_new_object();

    json_set(request, "command", json_new_text_array(command->argv));
    json_set(request, "env", json_new_text_array(command->env));
    json_set_text(request, "workdir", command->workdir);
    json_set_text(request, "user", command->user);
    json_set(request, "terminal", terminal_size_json(command->terminal));
    json_set_flag(request, "make_workdir", command->make_workdir);
    json_set_flag(request, "user_optional", command->user_optional);
    json_set_flag(request, "login", command->login);
    json_set_flag(request, "merge_stderr", command->merge_stderr);
    if (link_put_request(link, FRAME_START, process->id, request, err) < 0)
        return -1;
    if (!command->has_input)
        agent_process_send_input(link, process, NULL, 0);
    return 0;
}

void agent_process_attach(struct link *link, struct agent_process *process)
{
    const uint32_t owed[] = {(uint32_t)process->outputs[0].owed,
                             (uint32_t)process->outputs[1].owed};

    process->started = process->exited = false;
    process->outputs[0].ended = process->outputs[1].ended = false;
    link_put(link, FRAME_ATTACH, process->id, owed, sizeof(owed));
}

size_t agent_process_input_room(const struct agent_process *process)
{
    return process->input_ended ? 0 : MIN(STREAM_WINDOW - process->input_unread, FRAME_DATA_MAX);
}

void agent_process_send_input(struct link *link, struct agent_process *process, const void *data,
                              size_t size)
{
    process->input_unread += size;
    process->input_ended = size == 0;
    link_put(link, FRAME_STDIN, process->id, data, size);
}

void agent_process_give_credit(struct link *link, struct agent_process *process, size_t output,
                               size_t waiting)
{
    struct agent_output *stream = &process->outputs[output];
    const struct credit credit = {FRAME_STDOUT + (uint32_t)output,
                                  (uint32_t)(stream->owed - MIN(waiting, stream->owed))};

    if (stream->ended || process->stopping || credit.bytes < CREDIT_MIN)
        return;
    stream->owed -= credit.bytes;
    link_put(link, FRAME_CREDIT, process->id, &credit, sizeof(credit));
}

void agent_process_close_output(struct link *link, const struct agent_process *process,
                                size_t output)
{
    const uint32_t type = FRAME_STDOUT + (uint32_t)output;

    link_put(link, FRAME_CLOSE, process->id, &type, sizeof(type));
}

void agent_process_signal(struct link *link, const struct agent_process *process, int signal)
{
    const uint32_t number = (uint32_t)signal;

    link_put(link, FRAME_SIGNAL, process->id, &number, sizeof(number));
}

void agent_process_resize(struct link *link, const struct agent_process *process,
                          struct terminal_size size)
{
    link_put(link, FRAME_RESIZE, process->id, &size, sizeof(size));
}

void agent_process_stop(struct link *link, struct agent_process *process)
{
    process->stopping = true;
    link_put(link, FRAME_STOP, process->id, NULL, 0);
}
