/* What the session's thread does for processes: it checks the guest's frames, and passes them on.
 */
#include "vmm/supervisor/session_stream.h"

#include <signal.h>
#include <string.h>
#include <sys/eventfd.h>

/* Once all that a process wrote has come, what it left running gets this long to close its streams.
 * A terminal cannot tell just how much is still on its way. */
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

int session_process_copy(struct session_process *copy, const struct session_process *model,
                         struct error *err)
{
    *copy = (struct session_process){.report = model->report,
                                     .tag = model->tag ? strdup(model->tag) : NULL,
                                     .note = model->note ? strdup(model->note) : NULL,
                                     .input_credit = model->input_credit,
                                     .input_ended = model->input_ended,
                                     .private_input = model->private_input,
                                     .kill_at = model->kill_at,
                                     .finish_at = NO_DEADLINE,
                                     .finished = model->finished};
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

/* `failure` is NULL if the process has exited. */
static int finish(struct session *session, struct session_process *process,
                  const struct error *failure, struct error *err)
{
    static const char *const names[] = {"stdin", "stdout", "stderr"};
    const struct session_report *report = &process->report;
    json_object *details = json_new_object();

    json_set_int(details, "process", report->number);
    if (failure)
        json_set_text(details, "error", error_code_name(failure->code));
    else if (report->signal)
        json_set_int(details, "signal", report->signal);
    else
        json_set_int(details, "exit_code", report->exit_code);
    json_set_flag(details, "timed_out", report->timed_out);
    for (size_t i = 0; i < ARRAY_LEN(names); i++)
        json_set(details, names[i], stream_digest_end(&process->digests[i]));
    int status = audit_context_write(&session->sandbox->audit, "exit", details, err);

    process->finished = true;
    for (struct session_listener *each = TAKE(process->listeners); each; each = each->next) {
        each->process = NULL;
        each->report = *report;
        if (failure || status < 0)
            each->failure = failure ? *failure : *err;
        eventfd_write(each->wake, 1);
    }
    return status;
}

static int take_start(struct session *session, struct session_process *process,
                      const struct frame *frame, struct error *err)
{
    struct error failure;
    uint32_t pid;

    if (frame->type == FRAME_FAILED) {
        frame_reject(frame, &failure);
        int status = process->finished ? 0 : finish(session, process, &failure, err);
        session_process_remove(session, process);
        return status;
    }
    if (frame->type != FRAME_STARTED)
        return fail_frame(frame, err);
    if (frame_copy(frame, &pid, sizeof(pid), err) < 0)
        return -1;
    if (pid == 0 || pid > INT32_MAX)
        return fail_protocol(err, "a process id is out of range");
    process->report.pid = pid;
    process->announced = true;
    for (struct session_listener *each = process->listeners; each; each = each->next)
        each->report = process->report;
    return 0;
}

static int take_output(const struct session *session, struct session_process *process,
                       const struct frame *frame, struct error *err)
{
    const size_t index = frame->type - FRAME_STDOUT;
    struct session_stream *stream = &process->streams[index];

    if (stream->ended || frame->size > STREAM_WINDOW - stream->owed)
        return fail_protocol(err, "output came without credit");
    stream->ended = frame->size == 0;
    stream->owed += frame->size;
    stream->left -= stream->ended ? stream->left : MIN(stream->left, frame->size);
    if (process->finished || stream->ended)
        return 0;
    session_hash_stream(session, &process->digests[1 + index], frame->data, frame->size);
    for (struct session_listener *each = process->listeners; each; each = each->next) {
        if (fifo_append(&each->outputs[index], frame->data, frame->size, err) < 0)
            return -1;
        eventfd_write(each->wake, 1);
    }
    return 0;
}

static int take_exit(struct session_process *process, const struct frame *frame, struct error *err)
{
    static const char *const keys[] = {"stdout_left", "stderr_left"};
    SCOPED_JSON json_object *claim = frame_json(frame, err);
    struct session_report *report = &process->report;
    struct process_outcome outcome = {0};
    int64_t left;

    if (process->exited)
        return fail_protocol(err, "a frame is out of place");
    if (process_read_exit(claim, &outcome, err) < 0)
        return -1;
    report->exit_code = outcome.exit_code;
    report->signal = outcome.signal;
    report->out_of_memory = outcome.oom_kills > 0 && outcome.signal == SIGKILL;
    report->timed_out &= outcome.signal == SIGKILL;
    for (size_t i = 0; i < ARRAY_LEN(keys); i++) {
        if (!process->streams[i].ended && json_get_int(claim, keys[i], 0, INT32_MAX, &left))
            process->streams[i].left = (size_t)left;
    }
    process->exited = true;
    process->kill_at = NO_DEADLINE;
    return 0;
}

int session_processes_take(struct session *session, const struct frame *frame, struct error *err)
{
    struct session_process *process = session->processes;

    while (process && process->report.number != frame->id)
        process = process->next;
    if (!process)
        return fail_protocol(err, "a frame is for an unknown process");
    if (!process->announced)
        return take_start(session, process, frame, err);
    switch (frame->type) {
    case FRAME_STDOUT:
    case FRAME_STDERR:
        return take_output(session, process, frame, err);
    case FRAME_CREDIT:
        return process_read_credit(frame, &process->input_credit, err);
    case FRAME_EXITED:
        return take_exit(process, frame, err);
    default:
        return fail_protocol(err, "a frame is out of place");
    }
}

/* For what the slowest listener has taken. */
static int give_credit(struct link *link, struct session_process *process, size_t index,
                       struct error *err)
{
    struct session_stream *stream = &process->streams[index];
    size_t waiting = 0;

    for (const struct session_listener *each = process->listeners; each; each = each->next)
        waiting = MAX(waiting, fifo_size(&each->outputs[index]));
    const struct credit credit = {FRAME_STDOUT + (uint32_t)index,
                                  (uint32_t)(stream->owed - MIN(waiting, stream->owed))};
    if (stream->ended || credit.bytes < STREAM_WINDOW / 4 ||
        fifo_size(&link->out) > FRAME_REQUEST_MAX + 2 * SESSION_BACKLOG_MAX)
        return 0;
    stream->owed -= credit.bytes;
    return link_put(link, FRAME_CREDIT, process->report.number, &credit, sizeof(credit), err);
}

static bool is_over(const struct session_process *process)
{
    return process->exited && process->streams[0].ended && process->streams[1].ended;
}

static int advance(struct session *session, struct session_process *process, int64_t *wake,
                   struct error *err)
{
    struct link *link = &session->sandbox->guest.control;
    const struct session_stream *streams = process->streams;
    const bool over = is_over(process);
    const int64_t now = clock_now();

    if (now >= process->kill_at) {
        const uint32_t number = SIGKILL;
        process->kill_at = NO_DEADLINE;
        process->report.timed_out = true;
        if (link_put(link, FRAME_SIGNAL, process->report.number, &number, sizeof(number), err) < 0)
            return -1;
    }
    if (process->exited && process->finish_at == NO_DEADLINE && !streams[0].left &&
        !streams[1].left)
        process->finish_at = now + (process->report.terminal ? TERMINAL_LINGER_TIME : LINGER_TIME);
    if (!process->finished && (over || now >= process->finish_at) &&
        finish(session, process, NULL, err) < 0)
        return -1;
    if (over) {
        session_process_remove(session, process);
        return 0;
    }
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
        if (!is_over(process))
            continue;
        if (!process->finished && finish(session, process, NULL, err) < 0)
            return -1;
        session_process_remove(session, process);
    }
    return 0;
}

/* The agent then says again whatever it had said of the start, the streams' ends and the exit. */
int session_processes_attach(struct session *session, struct error *err)
{
    for (struct session_process *each = session->processes; each; each = each->next) {
        const uint32_t unread[] = {(uint32_t)each->streams[0].owed,
                                   (uint32_t)each->streams[1].owed};
        each->announced = each->exited = each->streams[0].ended = each->streams[1].ended = false;
        each->finish_at = NO_DEADLINE;
        if (link_put(&session->sandbox->guest.control, FRAME_ATTACH, each->report.number, unread,
                     sizeof(unread), err) < 0)
            return -1;
    }
    return 0;
}

int session_processes_end(struct session *session, const struct error *why, struct error *err)
{
    int status = 0;

    while (session->processes) {
        if (!session->processes->finished && finish(session, session->processes, why, err) < 0)
            status = -1;
        session_process_remove(session, session->processes);
    }
    return status;
}
