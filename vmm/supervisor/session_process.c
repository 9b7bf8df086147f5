/* The calls on a session's processes that other threads make. */
#include <errno.h>
#include <poll.h>
#include <string.h>
#include <sys/eventfd.h>

#include "vmm/base/fd.h"
#include "vmm/base/json_list.h"
#include "vmm/supervisor/session_stream.h"

/* The most output that one session_listener_next() returns. */
#define OUTPUT_CHUNK_MAX (64 * KIB)

static struct session_process *find(const struct session *session, struct session_target target,
                                    struct error *err)
{
    if (session_check_open(session, err) < 0)
        return NULL;
    for (struct session_process *each = session->processes; each; each = each->next) {
        if ((target.number || (each->agent.pid && !each->private_input)) && !each->finished &&
            (target.number ? target.number == each->agent.id
             : target.pid  ? target.pid == each->agent.pid
                           : target.tag && each->tag && !strcmp(target.tag, each->tag)))
            return each;
    }
    error_set(err, ERROR_NOT_FOUND, "there is no such process: it may have ended");
    return NULL;
}

static int check_backlog(const struct session *session, struct error *err)
{
    if (fifo_size(&session->sandbox->guest.control.out) > SESSION_BACKLOG_MAX)
        return fail(err, ERROR_OVERLOADED, "the guest has not yet read what it was sent");
    return 0;
}

static size_t note_size(const char *tag, const char *note)
{
    return (tag ? strlen(tag) : 0) + (note ? strlen(note) : 0);
}

static int check_limits(const struct session *session, const struct session_command *command,
                        struct error *err)
{
    size_t noted = note_size(command->tag, command->note);

    if (session->process_count >= SESSION_PROCESSES_MAX)
        return fail(err, ERROR_OVERLOADED, "the session already runs %d commands",
                    SESSION_PROCESSES_MAX);
    for (const struct session_process *each = session->processes; each; each = each->next)
        noted += note_size(each->tag, each->note);
    if (noted > SESSION_NOTES_MAX)
        return fail(err, ERROR_OVERLOADED,
                    "the session's commands together are over the limit of 8M");
    return check_backlog(session, err);
}

/* Returns the link to queue a frame on, and wakes the session's thread to send it. */
static struct link *control_link(struct session *session)
{
    eventfd_write(session->wake, 1);
    return &session->sandbox->guest.control;
}

static struct session_listener *add_listener(struct session *session,
                                             struct session_process *process, struct error *err)
{
    if (session->listener_count == SESSION_LISTENERS_MAX) {
        error_set(err, ERROR_OVERLOADED, "the session's processes already have %d listeners",
                  SESSION_LISTENERS_MAX);
        return NULL;
    }
    SCOPED_FD int wake = eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK);
    struct session_listener *listener = wake < 0 ? NULL : malloc(sizeof(*listener));
    if (!listener) {
        error_set_errno(err, "cannot listen to the process");
        return NULL;
    }
    *listener = (struct session_listener){session, process, fd_take(&wake),
                                          .report = session_process_report(process),
                                          .next = process->listeners};
    session->listener_count++;
    return process->listeners = listener;
}

static void remove_listener(struct session_listener *listener)
{
    struct session_listener **slot = listener->process ? &listener->process->listeners : NULL;

    while (slot && *slot != listener)
        slot = &(*slot)->next;
    if (slot) {
        *slot = listener->next;
        eventfd_write(listener->session->wake, 1);
    }
    listener->session->listener_count--;
    fd_close(&listener->wake);
    fifo_free(&listener->outputs[0]);
    fifo_free(&listener->outputs[1]);
    free(listener);
}

static struct session_process *add_process(struct session *session,
                                           const struct session_command *command, struct error *err)
{
    const struct session_process model = {
        .agent.id = ++session->last_number,
        .terminal = command->terminal,
        .tag = (char *)command->tag,
        .note = (char *)command->note,
        .private_input = command->private_input,
        .kill_at = command->timeout ? clock_now() + command->timeout : NO_DEADLINE,
    };

    return session_process_add(session, &model, err);
}

static int record_command(struct session *session, uint32_t number,
                          const struct session_command *command, struct error *err)
{
    json_object *details = json_new_object();

    json_set_int(details, "process", number);
    json_set(details, "command", json_new_text_array(command->argv));
    json_set(details, "env", audit_context_variable_names(command->env));
    json_set_text(details, "user", command->user);
    json_set_text(details, "workdir", command->workdir);
    json_set(details, "terminal", terminal_size_json(command->terminal));
    return audit_context_write(&session->sandbox->audit, "command", details, err);
}

/* The command is recorded in the audit log before it is sent to the guest. */
static int request_start(struct session *session, struct session_process *process,
                         const struct session_command *command, struct error *err)
{
    SCOPED_FREE const char **env =
        sandbox_command_env(&session->sandbox->command, command->env, err);
    const char *user = command->user ? command->user : session->sandbox->command.user;
    const struct agent_command start = {.argv = command->argv,
                                        .env = env,
                                        .workdir = command->workdir,
                                        .user = user ? user : SESSION_DEFAULT_USER,
                                        .terminal = command->terminal,
                                        .user_optional = !user,
                                        .login = true,
                                        .has_input = command->has_input};

    if (!env || record_command(session, process->agent.id, command, err) < 0)
        return -1;
    return agent_process_start(control_link(session), &process->agent, &start, err);
}

static int await_start(struct session_listener *listener, struct error *err)
{
    const int64_t deadline = clock_now() + SESSION_ANSWER_TIMEOUT;

    while (listener->process && !listener->report.pid) {
        if (!session_wait(listener->session, deadline))
            return fail_unresponsive(err);
    }
    *err = listener->failure;
    return listener->report.pid ? 0 : -1;
}

struct session_listener *session_spawn(struct session *session,
                                       const struct session_command *command, struct error *err)
{
    HOLD(&session->lock);

    if (session_admit(session, err) < 0 || check_limits(session, command, err) < 0)
        return NULL;
    struct session_process *process = add_process(session, command, err);
    if (!process)
        return NULL;
    struct session_listener *listener = add_listener(session, process, err);
    if (!listener || request_start(session, process, command, err) < 0) {
        if (listener)
            remove_listener(listener);
        session_process_remove(session, process);
        return NULL;
    }
    if (await_start(listener, err) < 0)
        remove_listener(TAKE(listener));
    return listener;
}

struct session_listener *session_listen(struct session *session, struct session_target target,
                                        struct error *err)
{
    HOLD(&session->lock);
    struct session_process *process = find(session, target, err);

    return process ? add_listener(session, process, err) : NULL;
}

void session_listener_close(struct session_listener **listener)
{
    if (!*listener)
        return;
    HOLD(&(*listener)->session->lock);
    remove_listener(TAKE(*listener));
}

static int take_event(struct session_listener *listener, struct buffer *output, struct error *err)
{
    HOLD(&listener->session->lock);

    for (size_t tries = 0; tries < ARRAY_LEN(listener->outputs); tries++) {
        const size_t index = listener->turn++ % ARRAY_LEN(listener->outputs);
        struct fifo *waiting = &listener->outputs[index];
        const size_t size = MIN(fifo_size(waiting), OUTPUT_CHUNK_MAX);
        if (size == 0)
            continue;
        if (buffer_append(output, fifo_front(waiting), size, err) < 0)
            return -1;
        fifo_drop(waiting, size);
        if (listener->process && listener->process->agent.outputs[index].owed >= STREAM_WINDOW / 4)
            eventfd_write(listener->session->wake, 1);
        return NEWS_STDOUT + (int)index;
    }
    if (listener->process)
        return NEWS_NONE;
    *err = listener->failure;
    return listener->failure.code ? -1 : NEWS_ENDED;
}

int session_listener_next(struct session_listener *listener, struct buffer *output, int cancel,
                          int64_t deadline, struct error *err)
{
    struct pollfd waits[] = {{listener->wake, POLLIN, 0}, {cancel, POLLIN, 0}};
    eventfd_t count;
    int event;

    while ((event = take_event(listener, output, err)) == NEWS_NONE && clock_now() < deadline) {
        if (TEMP_FAILURE_RETRY(poll(waits, ARRAY_LEN(waits), clock_poll_timeout(deadline))) < 0)
            return fail_errno(err, "cannot wait for the process");
        if (waits[1].revents)
            return fail_interrupted(err);
        eventfd_read(listener->wake, &count);
    }
    return event;
}

struct session_report session_listener_report(struct session_listener *listener)
{
    HOLD(&listener->session->lock);

    return listener->report;
}

int session_send_input(struct session *session, struct session_target target, const void *data,
                       size_t size, struct error *err)
{
    HOLD(&session->lock);
    int64_t deadline = clock_now() + SESSION_ANSWER_TIMEOUT;

    /* Input sent by process number is code, which session_record_code() has already admitted. */
    if (!target.number && session_admit(session, err) < 0)
        return -1;
    for (size_t sent = 0;;) {
        struct session_process *process = find(session, target, err);
        if (!process)
            return -1;
        if (process->agent.input_ended)
            return fail(err, ERROR_CONFLICT, "the process has no stdin, or it has been closed");
        target.number = process->agent.id;
        const size_t part = MIN(size - sent, agent_process_input_room(&process->agent));
        if (part > 0 && fifo_size(&session->sandbox->guest.control.out) < SESSION_BACKLOG_MAX / 2) {
            if (agent_process_send_input(control_link(session), &process->agent,
                                         (const char *)data + sent, part, err) < 0)
                return -1;
            session_hash_stream(session, &process->digests[0], (const char *)data + sent, part);
            sent += part;
            deadline = clock_now() + SESSION_ANSWER_TIMEOUT;
        } else if (sent < size && !session_wait(session, deadline)) {
            return fail(err, ERROR_TIMED_OUT, "the process stopped reading after %zu bytes", sent);
        }
        if (sent == size)
            return 0;
    }
}

int session_close_input(struct session *session, struct session_target target, struct error *err)
{
    HOLD(&session->lock);
    struct session_process *process = find(session, target, err);

    if (!process)
        return -1;
    if (process->terminal)
        return fail(err, ERROR_CONFLICT, "a terminal cannot be half closed: send it Ctrl-D");
    if (process->agent.input_ended)
        return 0;
    return agent_process_send_input(control_link(session), &process->agent, NULL, 0, err);
}

int session_signal(struct session *session, struct session_target target, int signal,
                   struct error *err)
{
    HOLD(&session->lock);
    const struct session_process *process = find(session, target, err);

    if (!process || check_backlog(session, err) < 0)
        return -1;
    return agent_process_signal(control_link(session), &process->agent, signal, err);
}

int session_resize(struct session *session, struct session_target target, struct terminal_size size,
                   struct error *err)
{
    HOLD(&session->lock);
    const struct session_process *process = find(session, target, err);

    if (!process || check_backlog(session, err) < 0)
        return -1;
    if (!process->terminal)
        return fail(err, ERROR_CONFLICT, "the process has no terminal");
    return agent_process_resize(control_link(session), &process->agent, size, err);
}

json_object *session_process_list(struct session *session, struct error *err)
{
    HOLD(&session->lock);
    SCOPED_JSON json_object *list = json_new_array();

    if (session_check_open(session, err) < 0)
        return NULL;
    for (const struct session_process *each = session->processes; each; each = each->next) {
        if (!each->note || !each->agent.pid || each->agent.exited || each->finished)
            continue;
        char *note = strdup(each->note);
        if (!note) {
            (void)fail_memory(err);
            return NULL;
        }
        json_object *config = json_new_object();
        json_object *about = json_new_object();
        json_object_set_serializer(config, json_object_userdata_to_json_string, note,
                                   json_object_free_userdata);
        json_set_int(about, "pid", each->agent.pid);
        json_set(about, "config", config);
        if (each->tag)
            json_set_text(about, "tag", each->tag);
        json_append(list, about);
    }
    return TAKE(list);
}
