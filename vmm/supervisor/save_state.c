/* The supervisor's own state in a snapshot: its commands, variables and log. It is a stored format,
 * so it only gains members. An imported snapshot's is hostile. */
#include <string.h>

#include "vmm/base/base64.h"
#include "vmm/engine/snapshot.h"
#include "vmm/supervisor/command.h"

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
        return fail(err, ERROR_BAD_SNAPSHOT, "the saved sandbox's list of commands is damaged");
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

json_object *save_state(const struct supervisor *s)
{
    json_object *saved = json_new_object();
    json_object *commands = json_new_array();

    for (const struct command *each = s->commands; each; each = each->next)
        json_append(commands, save_command(each));
    json_set_int(saved, "agent_level", s->save.agent_level);
    json_set(saved, "commands", commands);
    json_set_int(saved, "last_number", s->last_number);
    json_set(saved, "env", json_object_get(s->own_env));
    json_set_flag(saved, "had_egress", s->egress.denials);
    json_set(saved, "interpreter", interpreter_save(&s->interpreter));
    json_set(saved, "log", output_log_save(&s->log));
    return saved;
}

void save_attach_commands(struct supervisor *s)
{
    for (struct command *each = s->commands; each; each = each->next) {
        each->finish_at = each->must_stop ? clock_now() + GUEST_ANSWER_TIMEOUT : NO_DEADLINE;
        agent_process_attach(&s->guest.control, &each->agent);
    }
}

int save_read_state(struct save *save, const struct vm_snapshot *snapshot, struct error *err)
{
    if (snapshot_read_session(snapshot->file, &save->state, err) == 0)
        return 0;
    buffer_free(&save->state);
    return snapshot->disk_only ? 0 : -1;
}

/* The guest has its saved memory, and so its saved agent. */
static int take_agent_level(struct save *save, struct error *err)
{
    save->agent_level = MAX(spec_number(save->saved, "agent_level"), 1);
    if (save->agent_level > AGENT_LEVEL)
        return fail(
            err, ERROR_INCOMPATIBLE_SNAPSHOT,
            "the snapshot's memory holds the agent of a later release of mayfly. " SNAPSHOT_REMEDY);
    return 0;
}

int save_parse_state(struct supervisor *s, struct error *err)
{
    struct save *save = &s->save;
    SCOPED_BUFFER struct buffer text = save->state;

    save->state = (struct buffer){0};
    save->agent_level = AGENT_LEVEL;
    if (text.size == 0)
        return 0;
    save->saved = json_parse_object(text.data, text.size, err);
    if (strcmp(vm_start_kind(s->vm), "cold") != 0)
        return save->saved
                   ? take_agent_level(save, err)
                   : fail(err, ERROR_BAD_SNAPSHOT,
                          "the snapshot is damaged, in its session's state. " SNAPSHOT_REMEDY);
    if (save->saved) {
        json_object_object_del(save->saved, "commands");
        json_object_object_del(save->saved, "interpreter");
    }
    return 0;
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
    save_attach_commands(s);
    return 0;
}
