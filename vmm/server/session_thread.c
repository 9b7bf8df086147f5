/* The thread that starts a session, and holds its reservation until its supervisor has exited. The
 * session does not depend on it. session_table.h declares it. */
#include <poll.h>
#include <string.h>
#include <sys/eventfd.h>

#include "vmm/base/fd.h"
#include "vmm/base/memory.h"
#include "vmm/sandbox/spec.h"
#include "vmm/server/front.h"
#include "vmm/server/log.h"
#include "vmm/server/session_table.h"

/* How long a supervisor gets to exit, once it has reported its end. */
#define EXIT_TIMEOUT (60 * SECOND)
#define REDIAL_DELAY_MS 20

struct session_thread {
    struct session_record *record;
    struct tenant *tenant;
    struct session_start *start; /* until its outcome is published */
    struct reservation *reservation;
    struct child process; /* none if an earlier server started the session */
    struct sandbox_entry entry;

    /* How it ended, for the log. */
    const char *status;
    struct error error;
};

static void explain_failure(const struct sandbox_result *result, struct error *err)
{
    json_object *denial = result->denials ? json_object_array_get_idx(result->denials, 0) : NULL;
    const char *rule = json_get_text(denial, "rule");

    *err = result->error;
    if (!err->code)
        (void)fail_ended(err);
    if (result->status == STATUS_DENIED)
        err->code = rule && !strcmp(rule, "sessions.max") ? ERROR_QUOTA_EXCEEDED : ERROR_DENIED;
}

static int open_session(struct session_thread *thread, struct error *err)
{
    const struct sandbox_request *request = &thread->start->request;
    SCOPED_SUPERVISOR struct supervisor_handle supervisor = SUPERVISOR_NONE;
    SCOPED_RESULT struct sandbox_result result;

    share_pay_for_audit(account_of(thread->tenant), true);
    sandbox_result_init(&result);
    memcpy(result.id, thread->record->id, sizeof(result.id));
    SCOPED_SANDBOX struct sandbox *sandbox = sandbox_new(request, &supervisor, &result);
    for (enum sandbox_stage stage; (stage = sandbox_advance(sandbox)) != SANDBOX_DONE;) {
        if (stage != SANDBOX_ADMITTED)
            continue;
        thread->reservation = capacity_enter(thread->tenant, front_request_memory(request), err);
        if (thread->reservation)
            front_provide_vm(sandbox, thread->reservation, request->cancel, &supervisor);
        else
            sandbox_refuse(sandbox, err);
    }
    if (thread->reservation)
        capacity_end_turn(thread->reservation);
    if (!result.detached) {
        thread->status = sandbox_status_name(result.status);
        thread->error = result.error;
        explain_failure(&result, err);
        return -1;
    }
    thread->process = supervisor.process;
    supervisor.process = CHILD_NONE;
    return 0;
}

/* Opens the session's folder afresh, which is also what records a crash in the audit log. Returns
 * false if it has gone. */
static bool open_entry(struct session_thread *thread)
{
    struct error err;

    for (;; poll(NULL, 0, REDIAL_DELAY_MS)) {
        store_close(&thread->entry);
        if (store_open(&thread->entry, thread->record->id, &err) == 0)
            return true;
        if (err.code == ERROR_NOT_FOUND)
            return false;
    }
}

static void end_session(struct session_thread *thread)
{
    struct error err;

    pthread_mutex_lock(&session_table.lock);
    const char *reason = thread->record->end_reason;
    pthread_mutex_unlock(&session_table.lock);
    if (open_entry(thread) && client_kill(&thread->entry, reason, NULL, &err) < 0)
        log_failure("kill_failed", &err);
}

/* Returns the end report, or NULL if the connection failed first. */
static json_object *await_report(struct session_thread *thread)
{
    SCOPED_LINK struct link link = {.fd = -1};
    const int cancel = thread->record->cancel;
    struct error err;

    if (client_dial(&CLIENT_OF(&thread->entry, cancel), &link, "wait", NULL, &err) < 0)
        return NULL;
    /* Descriptors are what a server with thousands of sessions runs out of first. */
    store_close(&thread->entry);
    control_send_queued(&link);
    json_object *report = control_answer(&link, &err);
    if (report || err.code != ERROR_INTERRUPTED)
        return report;
    end_session(thread);
    link.cancel = -1;
    link.timeout_left = EXIT_TIMEOUT;
    return control_answer(&link, &err);
}

static void follow(struct session_thread *thread)
{
    SCOPED_JSON json_object *report = NULL;

    while (open_entry(thread) && thread->entry.state == SANDBOX_RUNNING &&
           !(report = await_report(thread)))
        poll(NULL, 0, REDIAL_DELAY_MS);
    const int exit_status =
        thread->process.pidfd < 0 ? 0 : child_wait(&thread->process, clock_now() + EXIT_TIMEOUT);
    child_destroy(&thread->process);

    const char *reason = json_get_text(report, "reason");
    const bool timed_out = reason && (!strcmp(reason, "expired") || !strcmp(reason, "cpu_time"));
    control_error_read(spec_part(report, "error"), &thread->error);
    if (!report && (thread->entry.crashed || exit_status != 0))
        thread->error.code = ERROR_HOST_ERROR;
    thread->status = sandbox_status_name(thread->error.code ? STATUS_ERROR
                                         : timed_out        ? STATUS_TIMED_OUT
                                                            : STATUS_CLOSED);
}

static void log_end(const struct session_thread *thread)
{
    json_object *details = json_new_object();

    json_set_text(details, "id", thread->record->id);
    json_set_text(details, "key", thread->tenant->name);
    json_set_text(details, "status", thread->status);
    json_set_text(details, "error", error_code_name(thread->error.code));
    log_event("session", details);
}

static void publish_open(struct session_thread *thread)
{
    HOLD(&session_table.lock);

    thread->record->stage = SESSION_RUNNING;
    if (thread->start)
        TAKE(thread->start)->done = true;
    pthread_cond_broadcast(&session_table.changed);
}

/* The record stays if the session is now paused, or still is after a resume that failed. */
static void publish_end(struct session_thread *thread, const struct error *failure)
{
    struct session_record *record = thread->record;
    SCOPED_ENTRY struct sandbox_entry left = SANDBOX_ENTRY_NONE;
    struct error err;
    const bool is_gone = store_open(&left, record->id, &err) < 0 && err.code == ERROR_NOT_FOUND;

    HOLD(&session_table.lock);
    fd_close(&record->cancel);
    record->stage = SESSION_IDLE;
    record->end_reason = NULL;
    record->expires = left.expires;
    if (is_gone)
        session_table_remove(record);
    if (thread->start) {
        thread->start->failure = *failure;
        thread->start->done = true;
    }
    pthread_cond_broadcast(&session_table.changed);
}

static void *session_main(void *argument)
{
    SCOPED_FREE struct session_thread *thread = argument;
    struct error failure = {0};

    if (!thread->start || open_session(thread, &failure) == 0) {
        publish_open(thread);
        follow(thread);
    }
    store_close(&thread->entry);
    capacity_leave(&thread->reservation);
    log_end(thread);
    publish_end(thread, &failure);
    tenant_release(&thread->tenant);
    return NULL;
}

int session_thread_start(struct session_record *record, struct tenant *tenant,
                         struct session_start *start, struct reservation **reservation,
                         struct error *err)
{
    struct session_thread *thread = memory_new(1, sizeof(*thread));

    *thread = (struct session_thread){record,     tenant_hold(tenant),
                                      start,      start ? NULL : *reservation,
                                      CHILD_NONE, .entry = SANDBOX_ENTRY_NONE};
    record->cancel = eventfd(0, EFD_CLOEXEC);
    if (record->cancel < 0)
        error_set_errno(err, "cannot start a session");
    if (start)
        start->request.cancel = record->cancel;
    session_claim(record->id);
    record->claimed = true;
    if (record->cancel < 0 || thread_start(session_main, thread, err) < 0) {
        tenant_release(&thread->tenant);
        free(thread);
        fd_close(&record->cancel);
        session_table_remove(record);
        return -1;
    }
    record->stage = start ? SESSION_STARTING : SESSION_RUNNING;
    record->generation++;
    if (!start)
        *reservation = NULL;
    return 0;
}

void session_thread_cancel(struct session_record *record, const char *reason)
{
    if (record->stage == SESSION_IDLE || record->end_reason)
        return;
    record->end_reason = reason;
    eventfd_write(record->cancel, 1);
    pthread_cond_broadcast(&session_table.changed);
}
