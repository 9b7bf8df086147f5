#include "vmm/supervisor/save.h"

#include <string.h>
#include <sys/socket.h>

#include "vmm/base/base64.h"
#include "vmm/base/fd.h"
#include "vmm/base/message.h"
#include "vmm/supervisor/command.h"

#define DETACH_TIMEOUT (120 * SECOND)
/* A pause at expiry that fails is tried again after this long. The session runs on meanwhile, until
 * this long after its lifetime. */
#define RETRY_INTERVAL (30 * SECOND)
#define EXPIRY_GRACE (300 * SECOND)

static json_object *save_command(const struct command *command)
{
    const struct agent_process *agent = &command->agent;
    SCOPED_BUFFER struct buffer input = {0};
    json_object *saved = json_new_object();

    base64_append(&input, fifo_front(&command->input), fifo_size(&command->input));
    json_set_int(saved, "number", agent->id);
    json_set_int(saved, "pid", agent->pid);
    json_set_int(saved, "input_unread", (int64_t)agent->input_unread);
    json_set_flag(saved, "input_ended", agent->input_ended);
    json_set_flag(saved, "input_closed", command->input_closed);
    json_set_text(saved, "input", input.data);
    json_set_flag(saved, "stopping", agent->stopping);
    json_set_flag(saved, "must_stop", command->must_stop);
    json_set_flag(saved, "timed_out", command->limit != LIMIT_NONE);
    json_set_flag(saved, "terminal", command->terminal);
    json_set_flag(saved, "interpreter", command->is_interpreter);
    json_set_flag(saved, "has_gap", command->has_gap);
    json_set_flag(saved, "mid_line", command->mid_line);
    json_set_flag(saved, "finished", command->finished);
    json_set_int(saved, "dropped", (int64_t)command->dropped);
    json_set_text(saved, "tag", command->tag);
    json_set_text(saved, "note", command->note);
    if (command->kill_at != NO_DEADLINE)
        json_set_int(saved, "time_left", MAX(command->kill_at - clock_now(), 0));
    return saved;
}

static int restore_command(struct supervisor *s, json_object *saved, struct error *err)
{
    const char *text = json_get_text(saved, "input");
    const uint32_t number = (uint32_t)spec_number(saved, "number");
    SCOPED_BUFFER struct buffer input = {0};

    if (number == 0 || command_find(s, number) ||
        (number > s->last_number && number != WARM_INTERPRETER_PROCESS))
        return fail(err, ERROR_HOST_ERROR, "the saved sandbox's list of commands is damaged");
    struct command *command =
        command_add(s, number, json_get_text(saved, "tag"), json_get_text(saved, "note"),
                    json_get_flag(saved, "interpreter"));
    struct agent_process *agent = &command->agent;

    agent->pid = (uint32_t)spec_number(saved, "pid");
    agent->input_unread = (size_t)MIN(spec_number(saved, "input_unread"), STREAM_WINDOW);
    agent->input_ended = json_get_flag(saved, "input_ended");
    agent->stopping = json_get_flag(saved, "stopping");
    command->input_closed = json_get_flag(saved, "input_closed");
    command->terminal = json_get_flag(saved, "terminal");
    command->has_gap = json_get_flag(saved, "has_gap");
    command->mid_line = json_get_flag(saved, "mid_line");
    command->finished = json_get_flag(saved, "finished");
    command->dropped = (uint64_t)spec_number(saved, "dropped");
    command->started_at = clock_now();
    command->kill_at = time_after(clock_now(), spec_span(saved, "time_left"));
    if (json_get_flag(saved, "must_stop"))
        command_stop(command, json_get_flag(saved, "timed_out") ? LIMIT_TIMEOUT : LIMIT_NONE);
    if (text && base64_decode(&input, text, strlen(text), err) < 0)
        return -1;
    if (input.size)
        fifo_append(&command->input, input.data, input.size);
    return 0;
}

/* What a supervisor that starts from the snapshot needs to carry on. */
static json_object *save_state(const struct supervisor *s)
{
    json_object *saved = json_new_object();
    json_object *commands = json_new_array();

    for (const struct command *each = s->commands; each; each = each->next)
        json_append(commands, save_command(each));
    json_set(saved, "commands", commands);
    json_set_int(saved, "last_number", s->last_number);
    json_set(saved, "env", json_object_get(s->own_env));
    json_set(saved, "interpreter", interpreter_save(&s->interpreter));
    json_set(saved, "log", output_log_save(&s->log));
    return saved;
}

/* Moves the commands to the control connection, which is new to them. */
static void attach_commands(struct supervisor *s)
{
    for (struct command *each = s->commands; each; each = each->next) {
        each->finish_at = each->must_stop ? clock_now() + GUEST_ANSWER_TIMEOUT : NO_DEADLINE;
        agent_process_attach(&s->guest.control, &each->agent);
    }
}

int save_restore(struct supervisor *s, json_object *saved, struct error *err)
{
    json_object *commands = json_get(saved, "commands", json_type_array);

    s->last_number = (uint32_t)MIN(spec_number(saved, "last_number"), WARM_INTERPRETER_PROCESS / 2);
    if (s->warm_up.has_interpreter)
        command_add(s, WARM_INTERPRETER_PROCESS, NULL, NULL, true)->started_at = clock_now();
    for (size_t i = MIN(json_length(commands), CONTROL_COMMANDS_MAX); i-- > 0;) {
        if (restore_command(s, json_object_array_get_idx(commands, i), err) < 0)
            return -1;
    }
    interpreter_restore(&s->interpreter, spec_part(saved, "interpreter"));
    output_log_restore(s, spec_part(saved, "log"));
    attach_commands(s);
    return 0;
}

/* `answer` is the writer's, or NULL after `failure`. */
static int record_save(struct supervisor *s, json_object *request, bool pauses, json_object *answer,
                       const struct error *failure, struct error *err)
{
    const bool for_fork = json_get_flag(request, "for_fork");
    json_object *details = json_new_object();

    json_set_text(details, "purpose", pauses ? "pause" : for_fork ? "fork" : "snapshot");
    json_set_text(details, "name", for_fork ? NULL : json_get_text(request, "id"));
    if (answer)
        json_set_int(details, "size", spec_number(answer, "size"));
    json_set_text(details, "error", answer ? NULL : error_code_name(failure->code));
    return recorder_record(&s->recorder, "snapshot", details, err);
}

static void begin(struct supervisor *s, json_object *request, bool pauses)
{
    struct save *save = &s->save;

    link_put(&s->guest.control, FRAME_DETACH, 0, NULL, 0);
    save->phase = SAVE_DETACHING;
    save->pauses = pauses;
    save->request = json_object_get(request);
    /* The guest runs until it answers, so it must not be able to stall far past its expiry. */
    save->deadline = MIN(clock_now() + DETACH_TIMEOUT,
                         time_after(MAX(s->expires_at, clock_now()), RETRY_INTERVAL));
}

static int start(struct supervisor *s, struct connection *c, bool pauses, struct error *err)
{
    struct error refusal;

    if (control_error_read(spec_part(spec_part(s->spec, "snapshots"), "refused"), &refusal)) {
        if (record_save(s, c->request, pauses, NULL, &refusal, err) == 0)
            *err = refusal;
        return -1;
    }
    if (s->save.phase != SAVE_IDLE || s->save.just_ended)
        return OPERATION_LATER;
    json_object_object_del(c->request, "at_expiry");
    begin(s, c->request, pauses);
    s->save.client = c;
    return OPERATION_DONE;
}

int save_start_pause(struct supervisor *s, struct connection *c, struct error *err)
{
    return start(s, c, true, err);
}

int save_start_snapshot(struct supervisor *s, struct connection *c, struct error *err)
{
    return start(s, c, false, err);
}

/* The save goes on without its client. */
void save_release(struct supervisor *s, struct connection *c)
{
    if (s->save.client == c)
        s->save.client = NULL;
}

bool save_at_expiry(struct supervisor *s)
{
    SCOPED_JSON json_object *request = json_new_object();

    if (!json_get_flag(spec_part(s->spec, "snapshots"), "at_expiry") ||
        clock_now() >= time_after(s->lifetime_end, EXPIRY_GRACE))
        return false;
    json_set_flag(request, "at_expiry", true);
    begin(s, request, true);
    return true;
}

int save_take_detach(struct supervisor *s, struct error *err)
{
    struct save *save = &s->save;
    int stream[2];
    int writer[2];

    if (save->phase != SAVE_DETACHING)
        return fail_protocol(err, "a frame is out of place");
    guest_close(&s->guest);
    if (commands_reap(s, err) < 0)
        return -1;
    if (socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, stream) < 0)
        return fail_errno(err, "cannot start a save");
    SCOPED_FD int for_monitor = stream[1];
    save->stream = stream[0];
    if (socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, writer) < 0)
        return fail_errno(err, "cannot start a save");
    SCOPED_FD int for_writer = writer[1];
    save->writer = LINK_OVER(writer[0], CONTROL_FRAME_MAX);
    save->phase = SAVE_WRITING;

    if (message_send(s->recorder.saves, "", 1, &(struct message_fds){{save->stream, for_writer}, 2},
                     0) < 0)
        return fail_errno(err, "cannot start a save");
    json_set(save->request, "saved", save_state(s));
    /* If the state is too large to send, the writer sees its connection end, and the save fails. */
    if (control_put_request(&save->writer, save->pauses ? "pause" : "snapshot",
                            json_object_get(save->request), err) < 0)
        shutdown(save->writer.fd, SHUT_WR);
    return vm_save_begin(s->vm, for_monitor, err);
}

/* Thaws the guest. It is not reseeded: its copies are, so they differ from it and from each other.
 */
static int run_on(struct supervisor *s, struct error *err)
{
    struct link *control = &s->guest.control;

    fd_close(&s->save.stream);
    *control = LINK_OVER(vm_connect(s->vm, PROTOCOL_PORT, err), FRAME_DATA_MAX);
    /* The agent had answered every question before it detached. */
    s->health.answer_due = 0;
    if (control->fd < 0)
        return -1;
    attach_commands(s);
    return 0;
}

static int conclude(struct supervisor *s, json_object *answer, const struct error *failure,
                    struct error *err)
{
    struct save *save = &s->save;
    SCOPED_JSON json_object *request = TAKE(save->request);
    const int recorded = record_save(s, request, save->pauses, answer, failure, err);

    link_close(&save->writer);
    save->phase = SAVE_IDLE;
    save->just_ended = true;
    supervisor_wake_at(s, 0);
    /* A pause that is stored stands even if the log has failed: the sandbox is not to be lost. */
    if (answer && save->pauses) {
        if (save->client)
            save->client->awaits_end = true;
        supervisor_end(s, "paused");
        return 0;
    }
    if (recorded < 0)
        return -1;
    if (save->client && answer)
        connection_finish(s, save->client, FRAME_DONE, NULL);
    else if (save->client)
        connection_fail(s, save->client, failure);
    /* A writer that was killed may have marked the folder as paused. */
    if (save->pauses)
        (void)!supervisor_expire_in(s, MAX(s->expires_at - clock_now(), 0), err);
    if (json_get_flag(request, "at_expiry"))
        s->expires_at = clock_now() + RETRY_INTERVAL;
    return run_on(s, err);
}

int save_advance(struct supervisor *s, struct error *err)
{
    struct save *save = &s->save;
    struct error failure;
    struct frame frame;

    save->just_ended = false;
    if (save->phase == SAVE_DETACHING && clock_now() >= save->deadline)
        return fail_unresponsive(err);
    if (save->phase != SAVE_WRITING || !(save->writer_ready & ~POLLOUT))
        return 0;
    save->writer_ready = 0;
    int found = link_read(&save->writer, &failure);
    if (found < 0)
        error_set(&failure, ERROR_NOT_SAVED, "the process that was writing the snapshot has ended");
    else if ((found = control_next(&save->writer, &frame, &failure)) == 0)
        return 0;
    SCOPED_JSON json_object *answer = found > 0 ? frame_json(&frame, &failure) : NULL;
    return conclude(s, answer, &failure, err);
}

/* The writer keeps its own deadline. */
void save_watch(struct supervisor *s)
{
    struct save *save = &s->save;

    if (save->phase == SAVE_DETACHING)
        supervisor_wake_at(s, save->deadline);
    if (save->phase == SAVE_WRITING)
        supervisor_watch(s, save->writer.fd, control_send_queued(&save->writer).events,
                         &save->writer_ready);
}
