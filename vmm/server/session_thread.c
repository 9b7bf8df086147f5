/* Starts a session, and holds its reservation until its supervisor has exited. One thread does the
 * start, and another the end: in between, the session is parked. The session does not depend on any
 * of this. session_table.h declares it. */
#include <poll.h>
#include <string.h>
#include <sys/eventfd.h>

#include "vmm/base/fd.h"
#include "vmm/base/memory.h"
#include "vmm/sandbox/spec.h"
#include "vmm/server/front.h"
#include "vmm/server/log.h"
#include "vmm/server/metrics.h"
#include "vmm/server/parking.h"
#include "vmm/server/session_table.h"
#include "vmm/server/usage.h"

/* How long a supervisor gets to exit, once it has reported its end. */
#define EXIT_TIMEOUT (60 * SECOND)
#define REDIAL_DELAY_MS 20
#define KILL_AGAIN_DELAY_MS 1000

struct session_thread {
    struct session_record *record;
    struct tenant *tenant;
    struct session_start *start; /* until its outcome is published */
    struct reservation *reservation;
    struct child process; /* none if an earlier server started the session */
    struct sandbox_entry entry;
    struct link wait; /* the end report comes on it */
    struct parked parked;

    /* How it ended, for the log and the metrics. */
    const char *status;
    json_object *totals;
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
        thread->start->denials = json_copy(result.denials);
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

/* A policy that allows no sessions ends those that run, but not one that is paused and is followed
 * only because it is frozen. If that is the case, calls off its end: the next tick asks again. */
static bool spare_paused(const struct sandbox_entry *entry)
{
    HOLD(&session_table.lock);
    struct session_record *record = session_table_find(entry->id);

    if (!record || entry->state != SANDBOX_PAUSED || entry->is_idle || session_table.ending_all)
        return false;
    SCOPED_TENANT struct tenant *tenant = tenants_find(record->key_id);
    if (tenant && record->stage == SESSION_RUNNING)
        record->end_reason = NULL;
    return tenant != NULL;
}

/* Takes {id, reason}. */
static void *killer_main(void *argument)
{
    SCOPED_JSON json_object *order = argument;
    const char *id = json_get_text(order, "id");
    const char *reason = json_get_text(order, "reason");

    for (; sessions_is_running(id); poll(NULL, 0, KILL_AGAIN_DELAY_MS)) {
        SCOPED_ENTRY struct sandbox_entry entry = SANDBOX_ENTRY_NONE;
        struct error err;

        if (store_open(&entry, id, &err) < 0
                ? err.code == ERROR_NOT_FOUND
                : (!strcmp(reason, "revoked") && spare_paused(&entry)) ||
                      client_kill(&entry, reason, NULL, &err) == 0)
            break;
        log_failure("kill_failed", &err);
    }
    return NULL;
}

/* Under the table's lock. After a failure the record can be cancelled again. */
static void start_killer(struct session_record *record)
{
    json_object *order = json_new_object();
    struct error err;

    json_set_text(order, "id", record->id);
    json_set_text(order, "reason", record->end_reason);
    if (thread_start(killer_main, order, &err) == 0)
        return;
    json_release(&order);
    record->end_reason = NULL;
    log_failure("kill_failed", &err);
}

/* `report` is NULL if the supervisor sent none. */
static void note_end(struct session_thread *thread, json_object *report)
{
    const int exit_status =
        thread->process.pidfd < 0 ? 0 : child_wait(&thread->process, clock_now() + EXIT_TIMEOUT);
    child_destroy(&thread->process);

    thread->totals = json_object_get(spec_part(report, "totals"));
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
    static const struct metric ended = {"mayfly_sessions_ended_total",
                                        "Sessions that have ended or paused, by status."};
    SCOPED_FREE char *labels = text_format("status=\"%s\"", thread->status);
    json_object *details = json_new_object();

    metrics_count_for(&ended, thread->tenant, labels);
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
    fd_close(&thread->record->cancel);
    if (thread->record->end_reason)
        start_killer(thread->record);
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
    record->went_idle = left.is_idle;
    if (is_gone)
        session_table_remove(record);
    if (failure) {
        thread->start->failure = *failure;
        thread->start->done = true;
    }
    pthread_cond_broadcast(&session_table.changed);
}

/* Frees `thread`. `failure` is NULL unless the session failed to start. */
static void finish(struct session_thread *thread, const struct error *failure)
{
    store_close(&thread->entry);
    usage_end(thread->record->id, thread->totals);
    json_release(&thread->totals);
    capacity_leave(&thread->reservation);
    log_end(thread);
    publish_end(thread, failure);
    tenant_release(&thread->tenant);
    free(thread);
}

static void *report_main(void *argument);

/* Asks for the end report, and parks the session until that comes. */
static int park(struct session_thread *thread)
{
    struct error err;

    if (client_dial(&CLIENT_OF(&thread->entry, -1), &thread->wait, "wait", NULL, &err) < 0 ||
        link_flush(&thread->wait, &err) < 0)
        return -1;
    store_close(&thread->entry);
    thread->parked = (struct parked){thread->wait.fd, report_main, thread};
    return parking_add(&thread->parked);
}

/* Parks a session that still runs or is frozen, or else finishes with it. Either way `thread` is
 * given up. */
static void follow(struct session_thread *thread)
{
    while (open_entry(thread) &&
           (thread->entry.state == SANDBOX_RUNNING || thread->entry.is_frozen)) {
        if (park(thread) == 0)
            return;
        link_close(&thread->wait);
        poll(NULL, 0, REDIAL_DELAY_MS);
    }
    note_end(thread, NULL);
    finish(thread, NULL);
}

static void *report_main(void *argument)
{
    struct session_thread *thread = argument;
    struct error err;
    SCOPED_JSON json_object *report = control_answer(&thread->wait, &err);

    link_close(&thread->wait);
    if (report) {
        note_end(thread, report);
        finish(thread, NULL);
    } else {
        poll(NULL, 0, REDIAL_DELAY_MS);
        follow(thread);
    }
    return NULL;
}

static void *session_main(void *argument)
{
    struct session_thread *thread = argument;
    struct error failure = {0};

    if (thread->start && open_session(thread, &failure) < 0) {
        finish(thread, &failure);
        return NULL;
    }
    if (thread->start)
        publish_open(thread);
    follow(thread);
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
    if (start)
        start->request.cancel = record->cancel = eventfd(0, EFD_CLOEXEC);
    const int status = start && record->cancel < 0 ? fail_errno(err, "cannot start a session") : 0;
    session_claim(record->id);
    record->claimed = true;
    if (status < 0 || thread_start(session_main, thread, err) < 0) {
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
    if (record->stage == SESSION_STARTING)
        eventfd_write(record->cancel, 1);
    else
        start_killer(record);
    pthread_cond_broadcast(&session_table.changed);
}
