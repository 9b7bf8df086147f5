/* The operations that start, find and steer commands. command.h declares them. */
#include <signal.h>
#include <string.h>

#include "vmm/base/json_list.h"
#include "vmm/sandbox/audit_context.h"
#include "vmm/sandbox/command.h"
#include "vmm/supervisor/command.h"
#include "vmm/supervisor/variables.h"

/* Of the notes and tags of all running commands. */
#define NOTES_MAX (8 * MIB)

static size_t note_size(const char *tag, const char *note)
{
    return (tag ? strlen(tag) : 0) + (note ? strlen(note) : 0);
}

static int check_limits(const struct supervisor *s, json_object *request, struct error *err)
{
    size_t noted = note_size(json_get_text(request, "tag"), json_get_text(request, "note"));

    if (s->command_count >= CONTROL_COMMANDS_MAX)
        return fail(err, ERROR_OVERLOADED, "the session already runs %d commands",
                    CONTROL_COMMANDS_MAX);
    for (const struct command *each = s->commands; each; each = each->next)
        noted += note_size(each->tag, each->note);
    if (noted > NOTES_MAX)
        return fail(err, ERROR_OVERLOADED,
                    "the session's commands together are over the limit of 8M");
    return check_backlog(s, err);
}

/* Returns NULL if the request has no terminal. */
static const struct terminal_size *read_terminal(json_object *request, struct terminal_size *size)
{
    json_object *terminal = spec_part(request, "terminal");

    *size = (struct terminal_size){(uint16_t)spec_number(terminal, "rows"),
                                   (uint16_t)spec_number(terminal, "columns")};
    return terminal ? size : NULL;
}

static int record_command(struct supervisor *s, uint32_t number, json_object *request,
                          struct error *err)
{
    SCOPED_FREE const char **env = json_text_list(json_get(request, "env", json_type_array), 0);
    json_object *details = json_new_object();
    struct terminal_size size;

    json_set_int(details, "process", number);
    json_set(details, "command", json_object_get(json_get(request, "command", json_type_array)));
    json_set(details, "env", audit_context_variable_names(env));
    json_set_text(details, "user", json_get_text(request, "user"));
    json_set_text(details, "workdir", json_get_text(request, "workdir"));
    json_set(details, "terminal", terminal_size_json(read_terminal(request, &size)));
    return recorder_record_for(&s->recorder, request, "command", details, err);
}

/* Fills in the sandbox's defaults. `workdir` holds the text that start->workdir may point to. */
static int place(const struct supervisor *s, json_object *request, struct agent_command *start,
                 char workdir[PATH_MAX], struct error *err)
{
    const char *user = json_get_text(request, "user");
    const char *usual = json_get_text(s->spec, "workdir");

    start->workdir = json_get_text(request, "workdir");
    start->user = user ? user : json_get_text(s->spec, "user");
    start->make_workdir = !start->workdir && json_get_flag(s->spec, "make_workdir");
    if (start->login) {
        start->user_optional = !start->user;
        start->user = start->user ? start->user : LOGIN_USER;
        if (!start->workdir && !login_start_folder(usual))
            return 0;
        const char *given = start->workdir ? start->workdir : "";
        start->make_workdir &= login_start_folder(usual) != NULL;
        start->workdir = workdir;
        return login_path_resolve(usual, given, workdir, err);
    }
    const int status =
        guest_path_join(usual ? usual : "/", start->workdir ? start->workdir : "", workdir, err);
    start->workdir = workdir;
    return status;
}

/* A session's command is in the audit log before it is sent. A run's is there already. */
struct command *command_spawn(struct supervisor *s, json_object *request, bool is_interpreter,
                              struct error *err)
{
    SCOPED_JSON json_object *variables =
        variables_merge(s->env, json_get(request, "env", json_type_array));
    SCOPED_FREE const char **argv =
        json_text_list(json_get(request, "command", json_type_array), 0);
    SCOPED_FREE const char **env = json_text_list(variables, 0);
    struct terminal_size size;
    char workdir[PATH_MAX];
    struct agent_command start = {.argv = argv,
                                  .env = env,
                                  .terminal = read_terminal(request, &size),
                                  .login = json_get_flag(request, "login"),
                                  .merge_stderr = json_get_flag(request, "merge_stderr"),
                                  .has_input = json_get_flag(request, "input")};

    if (!argv || !*argv) {
        error_set(err, ERROR_BAD_REQUEST, "\"command\" is not a list of strings");
        return NULL;
    }
    if (place(s, request, &start, workdir, err) < 0 || recorder_admit(s, err) < 0 ||
        check_limits(s, request, err) < 0 ||
        (s->is_session && record_command(s, s->last_number + 1, request, err) < 0))
        return NULL;
    if (s->is_session)
        health_measure(s);

    struct command *command = command_add(s, ++s->last_number, json_get_text(request, "tag"),
                                          json_get_text(request, "note"), is_interpreter);
    command->terminal = start.terminal;
    command->input_closed = !start.has_input;
    command->timeout = spec_span(s->is_session ? request : s->spec, "timeout");
    command->timeout = command->timeout ? command->timeout : NO_DEADLINE;
    /* This applies if the guest never reports the start. */
    command->kill_at = time_after(clock_now() + silence_limit(s), command->timeout);
    if (agent_process_start(&s->guest.control, &command->agent, &start, err) == 0)
        return command;
    command_remove(s, command);
    return NULL;
}

int command_start_exec(struct supervisor *s, struct connection *c, struct error *err)
{
    if (!s->is_session && s->working)
        return fail(err, ERROR_CONFLICT, "a run has only one command");
    /* The agent starts nothing before it has taken HELLO, so only a relay has to wait for that. */
    if (!s->working && (s->is_session || (s->egress.broker && !s->guest.confirmed)))
        return OPERATION_LATER;
    if (!s->working && supervisor_begin_work(s, err) < 0)
        return -1;

    struct command *command = command_spawn(s, c->request, false, err);
    if (!command)
        return -1;
    json_object *answer = json_new_object();
    json_set_flag(answer, "detach", json_get_flag(c->request, "detach"));
    c->owns_command = json_get_flag(c->request, "owned");
    return attached_add(s, c, command, answer, err);
}

static bool is_target(const struct command *command, json_object *target)
{
    const int64_t number = spec_number(target, "process");
    const int64_t pid = spec_number(target, "pid");
    const char *tag = json_get_text(target, "tag");

    /* No client may send an interpreter input that the audit log would not show. */
    if (command->finished || command->is_interpreter || !command->agent.pid)
        return false;
    if (number || pid)
        return number ? number == command->agent.id : pid == command->agent.pid;
    return tag && command->tag && !strcmp(tag, command->tag);
}

static int fail_no_command(struct error *err)
{
    return fail(err, ERROR_NOT_FOUND, "there is no such process: it may have ended");
}

static struct command *find_target(const struct supervisor *s, json_object *target,
                                   struct error *err)
{
    for (struct command *each = s->commands; each; each = each->next) {
        if (is_target(each, target))
            return each;
    }
    (void)fail_no_command(err);
    return NULL;
}

int command_start_attach(struct supervisor *s, struct connection *c, struct error *err)
{
    struct command *command = find_target(s, c->request, err);

    return command ? attached_add(s, c, command, json_new_object(), err) : -1;
}

int command_start_input(struct supervisor *s, struct connection *c, struct error *err)
{
    const bool only_close = json_get_flag(c->request, "only_close");

    if (!only_close && recorder_admit(s, err) < 0)
        return -1;
    const struct command *command = find_target(s, c->request, err);
    if (!command)
        return -1;
    if (command->input_closed && !only_close)
        return fail(err, ERROR_CONFLICT, "the process has no stdin, or it has been closed");
    if (command->terminal && only_close)
        return fail(err, ERROR_CONFLICT, "a terminal cannot be half closed: send it Ctrl-D");
    c->process = command->agent.id;
    return control_put(&c->link, FRAME_DONE, NULL, err) < 0 ? -1 : OPERATION_DONE;
}

int command_take_input(struct supervisor *s, struct connection *c, const struct frame *frame,
                       struct error *err)
{
    struct command *command = command_find(s, c->process);

    if (!command || command->finished)
        return fail_no_command(err);
    /* What came during a save would be missing from the saved state. */
    if (fifo_size(&command->input) > 0 || s->save.phase != SAVE_IDLE)
        return OPERATION_LATER;
    if (frame->type == FRAME_PING) {
        link_put(&c->link, FRAME_PONG, 0, NULL, 0);
        return OPERATION_DONE;
    }
    if (frame->type != FRAME_STDIN || frame->size > FRAME_DATA_MAX)
        return fail(err, ERROR_BAD_REQUEST, "a frame is out of place");
    if (command->input_closed && frame->size > 0)
        return fail(err, ERROR_CONFLICT, "the process has no stdin, or it has been closed");
    /* Input that keeps coming is more work, which a later call in the task may have forbidden. */
    if (frame->size > 0 && recorder_admit(s, err) < 0)
        return -1;
    command->input_closed |= frame->size == 0;
    fifo_append(&command->input, frame->data, frame->size);
    return OPERATION_DONE;
}

int command_advance_input(struct supervisor *s, struct connection *c, struct error *err)
{
    const struct command *command = command_find(s, c->process);

    return command && !command->finished ? 0 : fail_no_command(err);
}

int command_start_signal(struct supervisor *s, struct connection *c, struct error *err)
{
    const struct command *command = find_target(s, c->request, err);
    int64_t signal;

    if (!command || check_backlog(s, err) < 0)
        return -1;
    if (!json_get_int(c->request, "signal", 1, NSIG - 1, &signal))
        return fail(err, ERROR_BAD_REQUEST, "\"signal\" is not a signal's number");
    agent_process_signal(&s->guest.control, &command->agent, (int)signal);
    return connection_finish(s, c, FRAME_DONE, NULL);
}

int command_start_resize(struct supervisor *s, struct connection *c, struct error *err)
{
    const struct command *command = find_target(s, c->request, err);
    struct terminal_size size;

    if (!command || check_backlog(s, err) < 0)
        return -1;
    if (!command->terminal)
        return fail(err, ERROR_CONFLICT, "the process has no terminal");
    read_terminal(c->request, &size);
    agent_process_resize(&s->guest.control, &command->agent, size);
    return connection_finish(s, c, FRAME_DONE, NULL);
}

int command_start_list(struct supervisor *s, struct connection *c, struct error *err)
{
    json_object *answer = json_new_object();
    json_object *list = json_new_array();

    (void)err;
    for (const struct command *each = s->commands; each; each = each->next) {
        if (!each->note || !each->agent.pid || each->agent.exited || each->finished)
            continue;
        json_object *about = json_new_object();
        json_set_int(about, "pid", each->agent.pid);
        json_set_text(about, "tag", each->tag);
        json_set_text(about, "note", each->note);
        json_append(list, about);
    }
    json_set(answer, "commands", list);
    return connection_finish(s, c, FRAME_DONE, answer);
}
