/* Follows the commands in the guest: checks their frames, keeps their deadlines, records their
 * ends. */
#include "vmm/supervisor/command.h"

#include <signal.h>

#include "vmm/base/memory.h"

/* After a command has exited, a child such as `>(tee log)` gets this long to finish writing. In a
 * session a terminal gets longer, because the amount still in transit is not known exactly. */
#define LINGER_TIME (250 * MILLISECOND)
#define TERMINAL_LINGER_TIME (2 * SECOND)
/* After a limit, how long the guest gets to send the last output. */
#define DRAIN_TIME (5 * SECOND)
/* Long enough for an emulated guest that is short of memory, on a busy host. */
#define RUN_SILENCE_MAX (15 * SECOND)

/* Of the streams' text that is kept for the audit log, for all running commands together. */
#define TEXT_KEPT_MAX (32 * MIB)

int64_t silence_limit(const struct supervisor *s)
{
    return s->is_session ? GUEST_ANSWER_TIMEOUT : RUN_SILENCE_MAX;
}

bool is_backlogged(const struct supervisor *s)
{
    return fifo_size(&s->guest.control.out) > FRAME_REQUEST_MAX + 2 * REQUEST_BACKLOG_MAX;
}

int check_backlog(const struct supervisor *s, struct error *err)
{
    if (fifo_size(&s->guest.control.out) > REQUEST_BACKLOG_MAX)
        return fail(err, ERROR_OVERLOADED, "the guest has not yet read what it was sent");
    return 0;
}

struct command *command_add(struct supervisor *s, uint32_t number, const char *tag,
                            const char *note, bool is_interpreter)
{
    json_object *audit = spec_part(s->spec, "audit");
    struct command *command = memory_new(1, sizeof(*command));

    *command = (struct command){.agent.id = number,
                                .is_interpreter = is_interpreter,
                                .tag = text_copy(tag),
                                .note = text_copy(note),
                                .timeout = NO_DEADLINE,
                                .cpu_before = s->health.usage.cpu_time,
                                .kill_at = NO_DEADLINE,
                                .finish_at = NO_DEADLINE,
                                .denials = json_new_array(),
                                .next = s->commands};
    stream_digest_begin(&command->digests[0],
                        json_get_flag(audit, "full_input") && !is_interpreter);
    stream_digest_begin(&command->digests[1], json_get_flag(audit, "full_output"));
    stream_digest_begin(&command->digests[2], json_get_flag(audit, "full_output"));
    s->command_count++;
    return s->commands = command;
}

void command_remove(struct supervisor *s, struct command *command)
{
    struct command **slot = &s->commands;

    while (*slot != command)
        slot = &(*slot)->next;
    *slot = command->next;
    s->command_count--;
    for (size_t i = 0; i < ARRAY_LEN(command->digests); i++)
        buffer_free(&command->digests[i].text);
    fifo_free(&command->input);
    json_release(&command->denials);
    free(command->note);
    free(command->tag);
    free(command);
}

struct command *command_find(const struct supervisor *s, uint32_t number)
{
    struct command *command = s->commands;

    while (command && command->agent.id != number)
        command = command->next;
    return command;
}

bool commands_are_running(const struct supervisor *s)
{
    const struct command *command = s->commands;

    while (command && command->finished)
        command = command->next;
    return command;
}

void command_stop(struct command *command, enum process_limit limit)
{
    if (command->must_stop)
        return;
    command->must_stop = true;
    command->limit = limit;
    command->kill_at = NO_DEADLINE;
    if (!command->ended_at)
        command->ended_at = clock_now();
}

static void hash(const struct supervisor *s, struct command *command, size_t stream,
                 const void *data, size_t size)
{
    struct stream_digest *digest = &command->digests[stream];
    size_t kept = size;

    if (!s->is_session || command->finished)
        return;
    for (const struct command *each = s->commands; each && digest->keeps_text; each = each->next) {
        for (size_t i = 0; i < ARRAY_LEN(each->digests); i++)
            kept += each->digests[i].text.size;
    }
    digest->keeps_text &= kept <= TEXT_KEPT_MAX;
    stream_digest_add(digest, data, size);
}

/* A command that was stopped, and whose guest never confirmed that, counts as killed. */
static void set_status(json_object *object, const struct command *command)
{
    const struct agent_process *agent = &command->agent;

    if (agent->signal || !agent->exited)
        json_set_int(object, "signal", agent->exited ? agent->signal : SIGKILL);
    else
        json_set_int(object, "exit_code", agent->exit_code);
}

static int record_exit(struct supervisor *s, struct command *command, const struct error *failure,
                       struct error *err)
{
    static const char *const names[] = {"stdin", "stdout", "stderr"};
    json_object *details = json_new_object();

    json_set_int(details, "process", command->agent.id);
    if (failure)
        json_set_text(details, "error", error_code_name(failure->code));
    else
        set_status(details, command);
    json_set_flag(details, "timed_out", command->limit != LIMIT_NONE);
    for (size_t i = 0; i < ARRAY_LEN(names); i++)
        json_set(details, names[i], stream_digest_end(&command->digests[i]));
    return recorder_record(&s->recorder, "exit", details, err);
}

static json_object *describe_exit(struct supervisor *s, const struct command *command)
{
    const struct agent_process *agent = &command->agent;
    /* A shell reports a child that was killed as 128 plus the signal. */
    const bool killed = agent->signal == SIGKILL || agent->exit_code == 128 + SIGKILL;
    json_object *exit = json_new_object();

    health_measure(s);
    set_status(exit, command);
    if (command->limit != LIMIT_NONE)
        json_set_text(exit, "limit", command->limit == LIMIT_CPU_TIME ? "cpu_time" : "timeout");
    json_set_int(exit, "oom_kills", agent->oom_kills);
    json_set_flag(exit, "out_of_memory", killed && agent->oom_kills > 0);
    json_set_int(exit, "ended", command->ended_at);
    json_set_int(exit, "cpu_time", s->health.usage.cpu_time - command->cpu_before);
    json_set_int(exit, "max_memory", (int64_t)s->health.usage.max_memory);
    /* A run's egress ends with its command, before any file is copied out. */
    if (!s->is_session) {
        egress_stop(s);
        metering_stop(s);
    }
    if (!s->is_session && s->egress.failure.code)
        json_set(exit, "egress_error", control_error_json(&s->egress.failure));
    json_set(exit, "denials", json_object_get(command->denials));
    return exit;
}

/* Records the end, and tells those attached. `failure` is NULL if the command ran to an end. */
static int finish(struct supervisor *s, struct command *command, const struct error *failure,
                  struct error *err)
{
    if (command->finished)
        return 0;
    if (s->detached && record_exit(s, command, failure, err) < 0) {
        command->finished = true;
        return -1;
    }
    SCOPED_JSON json_object *report =
        failure ? control_error_json(failure) : describe_exit(s, command);
    command->finished = true;
    fifo_free(&command->input);
    /* Those who send it input find out in the next round. */
    supervisor_wake_at(s, 0);
    /* A client that still awaits the start has nothing to be told but that it never came. */
    while (command->attached) {
        struct connection *c = command->attached;
        if (c->answer && !failure) {
            (void)fail_unresponsive(err);
            connection_fail(s, c, err);
        } else {
            connection_finish(s, c, failure ? FRAME_FAILED : FRAME_EXITED, json_object_get(report));
        }
    }
    return 0;
}

static int retire(struct supervisor *s, struct command *command, const struct error *failure,
                  struct error *err)
{
    if (finish(s, command, failure, err) < 0)
        return -1;
    command_remove(s, command);
    return 0;
}

/* The agent says this again after each save. */
static int note_start(struct supervisor *s, struct command *command, struct error *err)
{
    if (!command->started_at) {
        command->started_at = clock_now();
        if (!command->must_stop)
            command->kill_at = time_after(command->started_at, command->timeout);
    }
    return attached_announce(s, command, err);
}

int commands_take_frame(struct supervisor *s, const struct frame *frame, struct error *err)
{
    struct command *command = command_find(s, frame->id);
    struct error failure;

    if (!command)
        return fail_protocol(err, "a frame is for an unknown process");
    const int event = agent_process_take(&command->agent, frame, &failure);
    switch (event) {
    case AGENT_NO_EVENT:
        return 0;
    case AGENT_STARTED:
        return note_start(s, command, err);
    case AGENT_NOT_STARTED:
        return retire(s, command, &failure, err);
    case AGENT_STDOUT:
    case AGENT_STDERR:
        hash(s, command, (size_t)(1 + event - AGENT_STDOUT), frame->data, frame->size);
        attached_pass(s, command, (size_t)(event - AGENT_STDOUT), frame);
        return 0;
    case AGENT_EXITED:
        if (!command->ended_at)
            command->ended_at = clock_now();
        return 0;
    default:
        *err = failure;
        return -1;
    }
}

static void send_input(struct supervisor *s, struct command *command)
{
    struct link *link = &s->guest.control;
    struct agent_process *agent = &command->agent;
    const size_t waiting = fifo_size(&command->input);
    const size_t size = MIN(waiting, agent_process_input_room(agent));

    if (agent->input_ended || agent->exited || command->must_stop ||
        (waiting ? size == 0 : !command->input_closed) || fifo_size(&link->out) > INPUT_BACKLOG_MAX)
        return;
    agent_process_send_input(link, agent, fifo_front(&command->input), size);
    hash(s, command, 0, fifo_front(&command->input), size);
    fifo_drop(&command->input, size);
    if (size == waiting && command->input.capacity > STREAM_WINDOW)
        fifo_free(&command->input);
    /* There may be more to send, and room for a client's next frame. */
    supervisor_wake_at(s, 0);
}

/* Gives the guest credit for the output that the slowest client has read. */
static void give_credit(struct supervisor *s, struct command *command, size_t output)
{
    size_t waiting = 0;

    if (is_backlogged(s))
        return;
    for (const struct connection *c = command->attached; c; c = c->next_attached)
        waiting = MAX(waiting, c->owed[output]);
    agent_process_give_credit(&s->guest.control, &command->agent, output, waiting);
}

/*
 * Once a command has exited, its children may still hold its output open. In a run they are killed
 * after a moment. In a session they run on, and the command is reported as ended.
 */
static int keep_deadlines(struct supervisor *s, struct command *command, struct error *err)
{
    struct agent_process *agent = &command->agent;
    const int64_t now = clock_now();
    const bool all_read = !agent->outputs[0].left && !agent->outputs[1].left;

    /* The timeout holds until the output that the guest promised at the exit has come. */
    if (agent->exited && (all_read || !s->is_session))
        command->kill_at = NO_DEADLINE;
    if (now >= command->kill_at)
        command_stop(command, agent->exited ? LIMIT_NONE : LIMIT_TIMEOUT);
    if (agent->exited && command->finish_at == NO_DEADLINE && (all_read || !s->is_session))
        command->finish_at =
            now + (command->terminal && s->is_session ? TERMINAL_LINGER_TIME : LINGER_TIME);
    if (now >= command->finish_at && !s->is_session)
        command_stop(command, LIMIT_NONE);

    /* After STOP the guest needs no credit, so a slow reader cannot delay the end. */
    if (command->must_stop && !agent->stopping) {
        command->finish_at = now + (command->limit != LIMIT_NONE ? DRAIN_TIME : silence_limit(s));
        agent_process_stop(&s->guest.control, agent);
    }
    if (now < command->finish_at) {
        supervisor_wake_at(s, MIN(command->kill_at, command->finish_at));
        return 0;
    }
    if (!s->is_session && command->limit == LIMIT_NONE)
        return fail_unresponsive(err);
    return finish(s, command, NULL, err);
}

int commands_reap(struct supervisor *s, struct error *err)
{
    for (struct command *command = s->commands, *next; command; command = next) {
        next = command->next;
        if (agent_process_is_over(&command->agent) && retire(s, command, NULL, err) < 0)
            return -1;
    }
    return 0;
}

int commands_advance(struct supervisor *s, struct error *err)
{
    if (commands_reap(s, err) < 0)
        return -1;
    for (struct command *command = s->commands; command; command = command->next) {
        if (!command->finished) {
            if (keep_deadlines(s, command, err) < 0)
                return -1;
            send_input(s, command);
        }
        give_credit(s, command, 0);
        give_credit(s, command, 1);
    }
    return 0;
}

static bool is_guest_failure(const struct error *err)
{
    return guest_is_lost(err) || err->code == ERROR_GUEST_PROTOCOL ||
           err->code == ERROR_GUEST_ERROR || err->code == ERROR_GUEST_PANIC ||
           err->code == ERROR_VM_STOPPED;
}

/* Those attached are told later, with every other client. */
void commands_end(struct supervisor *s)
{
    const struct error ended = connections_end_error(s);
    struct error ignored;

    for (struct command *command = s->commands; command; command = command->next) {
        /* Once a limit has stopped a command, report that limit, even if the guest then fails. */
        if (command->limit != LIMIT_NONE && is_guest_failure(&s->failure))
            (void)!finish(s, command, NULL, &ignored);
        if (!command->finished && s->detached)
            (void)!record_exit(s, command, &ended, &ignored);
        command->finished = true;
    }
}
