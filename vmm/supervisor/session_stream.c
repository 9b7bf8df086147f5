/* The session thread's side of processes: checks the guest's frames and passes them to
 * listeners. */
#include "vmm/supervisor/session_stream.h"

#include <signal.h>
#include <string.h>
#include <sys/eventfd.h>

/* After an exited process's own output has arrived, its children get this long to close its
 * streams. A terminal gets longer, because the amount still in transit is not known exactly. */
#define LINGER_TIME (250 * MILLISECOND)
#define TERMINAL_LINGER_TIME (2 * SECOND)

void session_process_remove(struct session *session, struct session_process *process)
{
    struct session_process **slot = &session->processes;

    while (*slot != process)
        slot = &(*slot)->next;
    *slot = process->next;
    session->process_count--;
    for (size_t i = 0; i < ARRAY_LEN(process->digests); i++)
        buffer_free(&process->digests[i].text);
    free(process->note);
    free(process->tag);
    free(process);
}

struct session_report session_process_report(const struct session_process *process)
{
    const struct agent_process *agent = &process->agent;

    return (struct session_report){
        .number = agent->id,
        .pid = agent->pid,
        .terminal = process->terminal,
        .timed_out = process->timed_out,
        .exit_code = agent->exit_code,
        .signal = agent->signal,
        .out_of_memory = agent->oom_kills > 0 &&
                         (agent->signal == SIGKILL || agent->exit_code == 128 + SIGKILL)};
}

int session_process_copy(struct session_process *copy, const struct session_process *model,
                         struct error *err)
{
    *copy = (struct session_process){.agent = model->agent,
                                     .terminal = model->terminal,
                                     .timed_out = model->timed_out,
                                     .tag = model->tag ? strdup(model->tag) : NULL,
                                     .note = model->note ? strdup(model->note) : NULL,
                                     .private_input = model->private_input,
                                     .kill_at = model->kill_at,
                                     .finish_at = NO_DEADLINE,
                                     .finished = model->finished};
    /* The copy has no listeners, so no output is waiting for one. */
    memset(copy->agent.outputs, 0, sizeof(copy->agent.outputs));
    return (model->tag && !copy->tag) || (model->note && !copy->note) ? fail_memory(err) : 0;
}

struct session_process *session_process_add(struct session *session,
                                            const struct session_process *model, struct error *err)
{
    struct session_process *process = malloc(sizeof(*process));

    if (!process) {
        (void)fail_memory(err);
        return NULL;
    }
    const int status = session_process_copy(process, model, err);
    for (size_t i = 0; i < ARRAY_LEN(process->digests); i++)
        stream_digest_begin(&process->digests[i], session->sandbox->audit.streams[i].keeps_text &&
                                                      (i > 0 || !model->private_input));
    process->next = session->processes;
    session->processes = process;
    session->process_count++;
    if (status < 0)
        session_process_remove(session, TAKE(process));
    return process;
}

void session_hash_stream(const struct session *session, struct stream_digest *digest,
                         const void *data, size_t size)
{
    size_t kept = size;

    for (const struct session_process *each = session->processes; each && digest->keeps_text;
         each = each->next) {
        for (size_t i = 0; i < ARRAY_LEN(each->digests); i++)
            kept += each->digests[i].text.size;
    }
    digest->keeps_text &= kept <= SESSION_TEXT_MAX;
    stream_digest_add(digest, data, size);
}

/* Records the exit and tells the listeners. `failure` is NULL if the process has exited. */
static int finish(struct session *session, struct session_process *process,
                  const struct error *failure, struct error *err)
{
    static const char *const names[] = {"stdin", "stdout", "stderr"};
    const struct session_report report = session_process_report(process);
    json_object *details = json_new_object();

    json_set_int(details, "process", report.number);
    if (failure)
        json_set_text(details, "error", error_code_name(failure->code));
    else if (report.signal)
        json_set_int(details, "signal", report.signal);
    else
        json_set_int(details, "exit_code", report.exit_code);
    json_set_flag(details, "timed_out", report.timed_out);
    for (size_t i = 0; i < ARRAY_LEN(names); i++)
        json_set(details, names[i], stream_digest_end(&process->digests[i]));
    int status = audit_context_write(&session->sandbox->audit, "exit", details, err);

    process->finished = true;
    for (struct session_listener *each = TAKE(process->listeners); each; each = each->next) {
        each->process = NULL;
        each->report = report;
        if (failure || status < 0)
            each->failure = failure ? *failure : *err;
        eventfd_write(each->wake, 1);
    }
    return status;
}

static int pass_output(const struct session *session, struct session_process *process, size_t index,
                       const struct frame *frame, struct error *err)
{
    if (process->finished)
        return 0;
    session_hash_stream(session, &process->digests[1 + index], frame->data, frame->size);
    for (struct session_listener *each = process->listeners; each; each = each->next) {
        if (fifo_append(&each->outputs[index], frame->data, frame->size, err) < 0)
            return -1;
        eventfd_write(each->wake, 1);
    }
    return 0;
}

/* Records how the process ended, unless that has been done, and removes it. */
static int retire(struct session *session, struct session_process *process,
                  const struct error *failure, struct error *err)
{
    const int status = process->finished ? 0 : finish(session, process, failure, err);

    session_process_remove(session, process);
    return status;
}

int session_processes_take(struct session *session, const struct frame *frame, struct error *err)
{
    struct session_process *process = session->processes;
    struct error failure;

    while (process && process->agent.id != frame->id)
        process = process->next;
    if (!process)
        return fail_protocol(err, "a frame is for an unknown process");
    const int event = agent_process_take(&process->agent, frame, &failure);
    switch (event) {
    case AGENT_NO_EVENT:
        return 0;
    case AGENT_STARTED:
        for (struct session_listener *each = process->listeners; each; each = each->next)
            each->report = session_process_report(process);
        return 0;
    case AGENT_NOT_STARTED:
        return retire(session, process, &failure, err);
    case AGENT_STDOUT:
    case AGENT_STDERR:
        return pass_output(session, process, (size_t)(event - AGENT_STDOUT), frame, err);
    case AGENT_EXITED:
        process->timed_out &= process->agent.signal == SIGKILL;
        process->kill_at = NO_DEADLINE;
        return 0;
    default:
        *err = failure;
        return -1;
    }
}

/* Gives the guest credit for the output that the slowest listener has read. */
static int give_credit(struct link *link, struct session_process *process, size_t index,
                       struct error *err)
{
    size_t waiting = 0;

    if (fifo_size(&link->out) > FRAME_REQUEST_MAX + 2 * SESSION_BACKLOG_MAX)
        return 0;
    for (const struct session_listener *each = process->listeners; each; each = each->next)
        waiting = MAX(waiting, fifo_size(&each->outputs[index]));
    return agent_process_give_credit(link, &process->agent, index, waiting, err);
}

static int advance(struct session *session, struct session_process *process, int64_t *wake,
                   struct error *err)
{
    struct link *link = &session->sandbox->guest.control;
    const struct agent_process *agent = &process->agent;
    const int64_t now = clock_now();

    if (agent_process_is_over(agent))
        return retire(session, process, NULL, err);
    if (now >= process->kill_at) {
        process->kill_at = NO_DEADLINE;
        process->timed_out = true;
        if (agent_process_signal(link, agent, SIGKILL, err) < 0)
            return -1;
    }
    if (agent->exited && process->finish_at == NO_DEADLINE && !agent->outputs[0].left &&
        !agent->outputs[1].left)
        process->finish_at = now + (process->terminal ? TERMINAL_LINGER_TIME : LINGER_TIME);
    if (!process->finished && now >= process->finish_at && finish(session, process, NULL, err) < 0)
        return -1;
    if (!process->finished)
        *wake = MIN(*wake, MIN(process->kill_at, process->finish_at));
    return give_credit(link, process, 0, err) < 0 ? -1 : give_credit(link, process, 1, err);
}

int session_processes_advance(struct session *session, int64_t *wake, struct error *err)
{
    for (struct session_process *process = session->processes, *next; process; process = next) {
        next = process->next;
        if (advance(session, process, wake, err) < 0)
            return -1;
    }
    return 0;
}

int session_processes_reap(struct session *session, struct error *err)
{
    for (struct session_process *process = session->processes, *next; process; process = next) {
        next = process->next;
        if (agent_process_is_over(&process->agent) && retire(session, process, NULL, err) < 0)
            return -1;
    }
    return 0;
}

int session_processes_attach(struct session *session, struct error *err)
{
    for (struct session_process *each = session->processes; each; each = each->next) {
        each->finish_at = NO_DEADLINE;
        if (agent_process_attach(&session->sandbox->guest.control, &each->agent, err) < 0)
            return -1;
    }
    return 0;
}

int session_processes_end(struct session *session, const struct error *why, struct error *err)
{
    int status = 0;

    while (session->processes) {
        if (retire(session, session->processes, why, err) < 0)
            status = -1;
    }
    return status;
}
