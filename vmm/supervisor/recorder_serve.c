/* The recorder's own process. recorder.h lists its requests. */
#include <errno.h>
#include <signal.h>
#include <string.h>
#include <sys/prctl.h>
#include <unistd.h>

#include "vmm/base/json_list.h"
#include "vmm/base/message.h"
#include "vmm/base/pathname.h"
#include "vmm/base/paths.h"
#include "vmm/base/unicode.h"
#include "vmm/policy/excerpt.h"
#include "vmm/policy/sequence.h"
#include "vmm/sandbox/pinned_image.h"
#include "vmm/sandbox/spec.h"
#include "vmm/sandbox/store.h"
#include "vmm/supervisor/recorder.h"
#include "vmm/supervisor/snapshot_writer.h"

/* The most that state.json may hold, which every listing reads. */
#define STATE_SIZE_MAX (4 * KIB)

struct records {
    json_object *spec;
    int folder;
    struct audit log;
    struct error unopened; /* has a code if the log could not be opened */
    bool pausing;
    bool end_recorded;
    struct child writer;
    int saves;
    struct late_egress late_egress;
};

static int record(struct records *records, const char *event, json_object *details,
                  struct error *err)
{
    *err = records->unopened;
    return err->code
               ? -1
               : spec_record(records->spec, &records->log, event, json_object_get(details), err);
}

/* Whether a member would stand in for one that the log or the sandbox's context sets. */
static bool forges_member(json_object *details)
{
    static const char *const reserved[] = {"time",   "event",  "version",   "seq", "key",
                                           "prev",   "hash",   "retention", "id",  "task",
                                           "caller", "labels", "tool",      NULL};

    json_object_object_foreach (details, key, value) {
        /* The broker cuts a long path itself. */
        const bool cuts_more = !strcmp(key, "cut") &&
                               !(spec_part(value, "path") && json_object_object_length(value) == 1);
        if (cuts_more || text_list_has(reserved, key))
            return true;
    }
    return false;
}

/* The log replaces bytes that are not UTF-8, which could give two members one name. */
static bool has_invalid_name(json_object *value)
{
    const bool is_list = json_object_is_type(value, json_type_array);
    uint32_t point;

    for (size_t i = 0; is_list && i < json_length(value); i++) {
        if (has_invalid_name(json_object_array_get_idx(value, i)))
            return true;
    }
    if (!json_object_is_type(value, json_type_object))
        return false;
    json_object_object_foreach (value, key, member) {
        for (size_t at = 0, size = strlen(key), length; at < size; at += length) {
            if ((length = unicode_decode(key + at, size - at, &point)) == 0)
                return true;
        }
        if (has_invalid_name(member))
            return true;
    }
    return false;
}

static int serve_record(struct records *records, json_object *request, struct error *err)
{
    static const char *const of_network[] = {"egress", "egress_end",   "egress_ended",
                                             "port",   "port_traffic", NULL};
    static const char *const of_session[] = {"command",  "exit",     "code",  "file_call",
                                             "files",    "snapshot", "close", "result",
                                             "teardown", "resume",   NULL};
    const char *event = json_get_text(request, "event");
    json_object *details = spec_part(request, "details");

    if (!event || (details && forges_member(details)) || has_invalid_name(details) ||
        !(text_list_has(of_network, event) ||
          (json_get_flag(records->spec, "session") && text_list_has(of_session, event))))
        return fail(err, ERROR_INTERNAL, "the supervisor may not record that event");
    /* A pause that is stored stands even if this record cannot be written. */
    const char *reason = strcmp(event, "close") ? NULL : json_get_text(details, "reason");
    records->pausing |= reason && !strcmp(reason, "paused");
    if (record(records, event, details, err) < 0)
        return -1;
    /* From here on a crash must not be recorded as a second end. A paused folder stays. */
    if (!strcmp(event, "result") && !records->pausing)
        store_hide(records->folder);
    records->end_recorded |= !strcmp(event, "result");
    return 0;
}

/* An open session cannot wait for approval, so that verdict is a denial too. The history's expiry
 * is renewed, or a task could retry until it had passed. */
static int serve_admit(struct records *records, struct error *err)
{
    SCOPED_POLICY struct policy *policy = policy_from_excerpt(spec_part(records->spec, "policy"));
    const char *task = json_get_text(records->spec, "task");
    SCOPED_HISTORY struct history history = HISTORY_NONE;
    SCOPED_DECISION struct decision decision = {.verdict = VERDICT_ALLOW};

    if (!task || !policy)
        return 0;
    history.owner = json_get_text(records->spec, "key_id");
    history.owner_name = json_get_text(records->spec, "key");
    if (history_open(&history, task, err) < 0)
        return -1;
    decide_open_session(policy, &history, &decision);
    if (decision.verdict == VERDICT_ALLOW)
        return 0;

    SCOPED_JSON json_object *details = json_new_object();
    json_set_text(details, "verdict", verdict_name(VERDICT_DENY));
    json_set_text(details, "rule", decision.rule);
    json_set_text(details, "reason", decision.reason.message);
    json_set_text(details, "policy", policy->path);
    json_set_text(details, "policy_sha256", policy->hash.hex);
    if (record(records, "decision", details, err) < 0 ||
        history_save(&history,
                     policy->task_expiry ? (int64_t)policy->task_expiry : HISTORY_EXPIRY_DEFAULT,
                     err) < 0)
        return -1;
    return fail(err, ERROR_DENIED, "denied: %s", decision.reason.message);
}

/* A session that was resumed needs its snapshot no more. Its VM holds the file open. The base
 * stays, for the next save to rest on. */
static int serve_state(struct records *records, json_object *request, struct error *err)
{
    SCOPED_JSON json_object *status = json_new_object();

    json_set_int(status, "started", spec_number(request, "started"));
    json_set(status, "vm", json_object_get(spec_part(request, "vm")));
    if (strlen(json_format(status, false, NULL)) > STATE_SIZE_MAX)
        return fail(err, ERROR_TOO_LARGE, "the sandbox's state is too large");
    *err = records->unopened;
    if (err->code || store_set_state(records->folder, status, SANDBOX_RUNNING,
                                     spec_span(request, "expires"), err) < 0)
        return -1;
    unlinkat(records->folder, STORE_SNAPSHOT, 0);
    return 0;
}

/* If the end is not on record, the folder stays, for its next reader to record a crash. But a pause
 * that was overtaken by a kill must not be left looking paused. */
static int serve_finish(struct records *records, json_object *request, struct error *err)
{
    SCOPED_JSON json_object *status = json_new_object();

    child_destroy(&records->writer);
    if (json_get_flag(request, "paused"))
        return 0;
    if (!records->end_recorded &&
        store_set_state(records->folder, status, SANDBOX_RUNNING, 0, err) == 0)
        return 0;
    store_delete_folder(records->folder, json_get_text(records->spec, "id"));
    return 0;
}

static int serve_request(struct records *records, const struct frame *frame, struct error *err)
{
    SCOPED_JSON json_object *request = control_read_request(frame, err);
    const char *op = json_get_text(request, "op");

    if (!request)
        return -1;
    if (!strcmp(op, "record"))
        return serve_record(records, request, err);
    if (json_get_flag(records->spec, "session")) {
        if (!strcmp(op, "admit"))
            return serve_admit(records, err);
        if (!strcmp(op, "egress"))
            return late_egress_serve(&records->late_egress, records->folder, records->saves, err);
        if (!strcmp(op, "state"))
            return serve_state(records, request, err);
        if (!strcmp(op, "finish"))
            return serve_finish(records, request, err);
    }
    return fail(err, ERROR_INTERNAL, "the recorder has no such request");
}

static int serve_link(struct records *records, struct link *link, struct error *err)
{
    struct frame frame;
    int found;

    if (link_read(link, err) < 0)
        return -1;
    while ((found = link_next(link, &frame, err)) > 0) {
        struct error failure;

        if (serve_request(records, &frame, &failure) < 0)
            link_put_failure(link, 0, &failure);
        else if (control_put(link, FRAME_DONE, NULL, err) < 0)
            return -1;
        if (link_flush(link, err) < 0)
            return -1;
    }
    if (fifo_size(&link->in) == 0 && link->in.capacity > FRAME_DATA_MAX)
        fifo_free(&link->in);
    return found;
}

/* A save takes seconds, so it has a process of its own. There is one at a time. If it cannot be
 * started, the supervisor sees its connection end. */
static int start_writer(struct records *records, int saves, int link)
{
    SCOPED_MESSAGE_FDS struct message_fds fds = {0};
    SCOPED_LAYERS const struct layer_files *layers = NULL;

    if (layer_files_receive(saves, &fds, &layers) < 0 || fds.count < 3)
        return -1;
    child_destroy(&records->writer);
    const pid_t parent = getpid();
    if (child_fork(&records->writer) != 0)
        return 0;
    close(saves);
    close(link);
    if (prctl(PR_SET_PDEATHSIG, SIGKILL, 0, 0, 0) == 0 && getppid() == parent)
        snapshot_writer_serve(records->spec, records->folder, fds.fds[0], fds.fds[1], fds.fds[2],
                              layers, fds.count > 3 ? fds.fds[3] : -1);
    _exit(0);
}

/* The working folder is left, so that it can be unmounted. So the state folder's path is made
 * absolute first. */
static int leave_working_folder(struct error *err)
{
    char state[PATH_MAX];
    char absolute[PATH_MAX];

    if (paths_state(state, err) < 0)
        return -1;
    if (!pathname_resolve(state, absolute) || setenv("MAYFLY_HOME", absolute, 1) < 0 ||
        chdir("/") < 0)
        return fail_errno(err, "cannot tell where the state folder is");
    return 0;
}

void recorder_serve(json_object *spec, int folder, int socket, int saves, struct late_egress late)
{
    struct records records = {
        spec, folder, AUDIT_NONE, .writer = CHILD_NONE, .saves = saves, .late_egress = late};
    SCOPED_LINK struct link link = LINK_OVER(socket, AUDIT_LINE_MAX);
    struct error err;

    if (leave_working_folder(&err) < 0 || spec_open_log(spec, &records.log, &err) < 0)
        records.unopened = err;
    if (folder >= 0 && json_get_flag(spec_part(spec, "vm"), "can_save"))
        pinned_image_link_stored(folder);
    for (;;) {
        struct pollfd waits[] = {
            {socket, POLLIN, 0}, {saves, POLLIN, 0}, {records.writer.pidfd, POLLIN, 0}};
        if (TEMP_FAILURE_RETRY(poll(waits, ARRAY_LEN(waits), -1)) < 0)
            break;
        if (waits[2].revents)
            child_destroy(&records.writer);
        if ((waits[0].revents && serve_link(&records, &link, &err) < 0) ||
            (waits[1].revents && start_writer(&records, saves, socket) < 0))
            break;
    }
    child_destroy(&records.writer);
    audit_close(&records.log);
}
