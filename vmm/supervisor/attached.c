/* The connections that read a command's output. Each returns credit as its client reads, and the
 * guest gets credit only for what all have read. command.h declares these. */
#include <signal.h>

#include "vmm/supervisor/command.h"

static int announce(struct supervisor *s, struct connection *c, struct error *err)
{
    struct command *command = c->command;
    json_object *answer = TAKE(c->answer);

    json_set_int(answer, "process", command->agent.id);
    json_set_int(answer, "pid", command->agent.pid);
    json_set_flag(answer, "terminal", command->terminal);
    json_set_int(answer, "started", command->started_at);
    if (json_get_flag(answer, "detach"))
        return connection_finish(s, c, FRAME_DONE, answer);
    if (control_put(&c->link, FRAME_DONE, answer, err) < 0)
        return -1;
    output_log_replay(&s->log, c);
    return OPERATION_DONE;
}

int attached_add(struct supervisor *s, struct connection *c, struct command *command,
                 json_object *answer, struct error *err)
{
    size_t count = 0;

    c->answer = answer;
    for (const struct connection *each = s->connections; each; each = each->next)
        count += each->command != NULL;
    /* A command or a cell that has just been sent must be followed. Each has its own limit. */
    if (count >= CONTROL_ATTACHED_MAX && command->agent.pid && !c->context)
        return fail(err, ERROR_OVERLOADED, "the session's processes already have %d listeners",
                    CONTROL_ATTACHED_MAX);
    c->command = command;
    c->next_attached = command->attached;
    command->attached = c;
    c->opened_at = clock_now();
    return command->started_at ? announce(s, c, err) : OPERATION_DONE;
}

int attached_announce(struct supervisor *s, struct command *command, struct error *err)
{
    for (struct connection *c = command->attached, *next; c; c = next) {
        next = c->next_attached;
        if (c->answer && announce(s, c, err) < 0)
            return -1;
    }
    return 0;
}

void attached_pass(struct supervisor *s, struct command *command, size_t output,
                   const struct frame *frame)
{
    if (output == 0)
        command->mid_line = frame->data[frame->size - 1] != '\n';
    if (!command->attached && !command->is_interpreter && s->is_session)
        output_log_add(s, command->agent.id, frame->type, frame->data, frame->size);
    for (struct connection *c = command->attached; c; c = c->next_attached) {
        link_put(&c->link, frame->type, 0, frame->data, frame->size);
        c->owed[output] += frame->size;
    }
}

/* Credit for bytes that are still in the queue would let the queue grow without bound. */
static int take_credit(struct connection *c, const struct frame *frame, struct error *err)
{
    struct credit credit;

    if (frame_copy(frame, &credit, sizeof(credit), err) < 0 ||
        (credit.stream != FRAME_STDOUT && credit.stream != FRAME_STDERR) ||
        credit.bytes > c->owed[credit.stream - FRAME_STDOUT])
        return fail(err, ERROR_BAD_REQUEST, "the credit is for more than was sent");
    c->owed[credit.stream - FRAME_STDOUT] -= credit.bytes;
    return 0;
}

static int steer(struct supervisor *s, struct command *command, const struct frame *frame,
                 struct error *err)
{
    struct link *link = &s->guest.control;
    struct terminal_size size;
    uint32_t number = 0;

    if (frame->type == FRAME_RESIZE && frame_copy(frame, &size, sizeof(size), err) == 0) {
        agent_process_resize(link, &command->agent, size);
        return 0;
    }
    (void)!frame_copy(frame, &number, sizeof(number), err);
    if (frame->type == FRAME_CLOSE && (number == FRAME_STDOUT || number == FRAME_STDERR)) {
        agent_process_close_output(link, &command->agent, number - FRAME_STDOUT);
        return 0;
    }
    if (frame->type != FRAME_SIGNAL || number == 0 || number >= NSIG)
        return fail(err, ERROR_BAD_REQUEST, "a frame is out of place");
    /* The next cell must not be given to an interpreter that is about to die. */
    if (number == SIGKILL && command->is_interpreter)
        command_stop(command, LIMIT_NONE);
    agent_process_signal(link, &command->agent, (int)number);
    return 0;
}

int attached_take(struct supervisor *s, struct connection *c, const struct frame *frame,
                  struct error *err)
{
    if (frame->type == FRAME_CREDIT)
        return take_credit(c, frame, err) < 0 ? -1 : OPERATION_DONE;
    if (s->save.phase != SAVE_IDLE || is_backlogged(s))
        return OPERATION_LATER;
    return steer(s, c->command, frame, err) < 0 ? -1 : OPERATION_DONE;
}

/* A run's guest is pinged instead. */
int attached_advance(struct supervisor *s, struct connection *c, struct error *err)
{
    const int64_t deadline = c->opened_at + GUEST_ANSWER_TIMEOUT;

    if (!c->answer || !s->is_session)
        return 0;
    supervisor_wake_at(s, deadline);
    return clock_now() < deadline ? 0 : fail_unresponsive(err);
}

void attached_release(struct supervisor *s, struct connection *c)
{
    struct command *command = TAKE(c->command);

    (void)s;
    if (!command)
        return;
    struct connection **slot = &command->attached;
    while (*slot != c)
        slot = &(*slot)->next_attached;
    *slot = c->next_attached;
    if (command->finished)
        return;
    if (c->owns_command)
        command_stop(command, LIMIT_NONE);
    if (!command->attached && !command->is_interpreter && !c->finished)
        command->has_gap |= c->lost_data || fifo_size(&c->link.out) > 0;
}
