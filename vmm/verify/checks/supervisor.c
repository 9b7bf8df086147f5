/* Checks the supervisor: the host process that reads what one sandbox's guest sends. `mayfly run`
 * forks its supervisor and the server spawns one, so both kinds are examined. */
#include <errno.h>
#include <poll.h>
#include <signal.h>
#include <stdio.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "vmm/base/fd.h"
#include "vmm/base/json_list.h"
#include "vmm/sandbox/store.h"
#include "vmm/verify/api.h"
#include "vmm/verify/check.h"
#include "vmm/verify/process_memory.h"

#define RECORD_TIMEOUT (900 * SECOND)
#define KILLED_RECORD_TIMEOUT (20 * SECOND)
#define SERVED_RUN_SECONDS 900

/* Waits until the task has an `event`, or a result, in the audit log. Returns all the records. */
static json_object *await_record(struct verify_run *verify, const char *task, const char *event,
                                 int64_t timeout, struct error *err)
{
    const int64_t deadline = clock_now() + timeout;

    for (;;) {
        SCOPED_JSON json_object *records = verify_run_read_audit(verify, err);
        if (!records || audit_find(records, task, event) || audit_find(records, task, "result") ||
            clock_now() >= deadline ||
            fd_wait(verify->interrupt, POLLIN, clock_now() + 100 * MILLISECOND) == 0)
            return TAKE(records);
    }
}

static int make_served(struct verify_run *verify, struct fixture *fixture, struct error *err)
{
    struct job *job = &fixture->job;
    SCOPED_JSON json_object *body =
        new_pair("input", new_pair("outlast", json_object_new_int(SERVED_RUN_SECONDS)));
    const struct api_request call = {OWNER, "POST", "/v1/tools/" PROBE_TOOL, .body = body,
                                     .header = "Prefer: respond-async"};
    SCOPED_REPLY struct api_reply reply = {0};

    snprintf(job->task, sizeof(job->task), "%s", job_new_task().text);
    json_set_text(body, "task", job->task);
    if (api_call(verify, &call, &reply, err) < 0)
        return -1;
    if (reply.status != 202)
        return fail(err, ERROR_NO_ANSWER, "the server answered a call with %ld: %s", reply.status,
                    text_at(reply.body, "error.message"));
    SCOPED_JSON json_object *records =
        await_record(verify, job->task, "start", RECORD_TIMEOUT, err);
    if (!records)
        return -1;
    if (!audit_find(records, job->task, "start"))
        return fail(err, ERROR_NO_ANSWER, "the server's run did not start: %s",
                    text_at(audit_find(records, job->task, "result"), "error.message"));
    fixture->answers = TAKE(reply.body);
    return process_tree_find(&job->process_tree, verify->server.job.process.pid, err);
}

static struct fixture *fixture_served(struct verify_run *verify, struct error *err)
{
    return fixture_obtain(verify, &verify->served, make_served, err);
}

static const char *served_folder(struct verify_run *verify)
{
    SCOPED_JSON json_object *name =
        new_text(STORE_FOLDER "/%s", text_at(verify->served.answers, "id"));

    return verify_run_path(verify, json_text(name));
}

/* A NULL `fixture` passes on an earlier error. */
static const struct process_info *find(const struct fixture *fixture, const char *name,
                                       struct error *err)
{
    const struct process_info *found =
        fixture ? process_tree_member(&fixture->job.process_tree, name) : NULL;

    if (fixture && !found)
        error_set(err, ERROR_HOST_ERROR, "the sandbox's %s is not in sight in /proc", name);
    return found;
}

static void observe_confined(struct verify_run *verify, const struct process_info *process)
{
    char folder[32];

    snprintf(folder, sizeof(folder), "/proc/%d", process->pid);
    if (!strcmp(process->name, SUPERVISOR))
        observe_seccomp(verify, process, folder);
    const bool no_new_privs = !strcmp(status_read(folder, "NoNewPrivs").text, "1");
    observe(verify, no_new_privs, "%s: %s gain privileges", process->name,
            no_new_privs ? "cannot" : "can");
    /* The control is the command that started it, which is dumpable. */
    if (!process_is_dumpable(verify->main.job.process.pid)) {
        not_tested(verify, "this host does not show whether %s is dumpable", process->name);
        return;
    }
    const bool dumpable = process_is_dumpable(process->pid);
    observe(verify, !dumpable, "%s: %s", process->name, dumpable ? "dumpable" : "not dumpable");
}

static int check_confined(struct verify_run *verify, struct error *err)
{
    for (const char *const *name = WORDS(SUPERVISOR, RECORDER); *name; name++) {
        const struct process_info *process = find(fixture_main(verify, err), *name, err);
        if (!process)
            return -1;
        observe_confined(verify, process);
    }
    return 0;
}

/* What is searched for: a description of each value, and the value. The state folder's path is the
 * control, since every supervisor has it in its environment. */
#define CONTROL "the state folder's path"

static json_object *list_private_values(const struct verify_run *verify)
{
    json_object *values = new_pair(CONTROL, json_object_new_string(verify->folder));

    json_object_object_foreach (verify->canaries, name, canary) {
        SCOPED_JSON json_object *what = new_text("the secret %s", name);
        json_set(values, json_text(what), json_object_get(canary));
    }
    json_set_text(values, "the host's canary variable", verify->variable.text);
    json_set_text(values, "$MAYFLY_API_KEY", verify->api_key.text);
    json_set_text(values, "the caller's API key", text_at(verify->server.answers, OWNER_KEY_NAME));
    return values;
}

static void observe_search(struct verify_run *verify, const char *whose,
                           const struct process_info *process, const char *part,
                           process_search *search)
{
    SCOPED_JSON json_object *values = list_private_values(verify);
    SCOPED_JSON json_object *found = json_new_object();
    struct error err;

    if (search(process->pid, values, found, &err) < 0) {
        not_tested(verify, "the %s of %s %s: %s", part, whose, process->name, err.message);
        return;
    }
    SCOPED_JSON json_object *held = json_new_array();
    json_object_object_foreach (found, what, flag) {
        (void)flag;
        if (strcmp(what, CONTROL) != 0)
            json_append_text(held, what);
    }
    SCOPED_JSON json_object *names = new_joined(held, ", ");
    if (!json_get_flag(found, CONTROL))
        observe(verify, false, "the search of %s's %s missed " CONTROL, process->name, part);
    else
        observe(verify, item_count(held) == 0, "the %s of %s %s holds %s", part, whose,
                process->name, item_count(held) ? json_text(names) : "no secret and no API key");
}

static int search_process(struct verify_run *verify, const char *whose,
                          const struct fixture *fixture, const char *name, struct error *err)
{
    const struct process_info *process = find(fixture, name, err);

    if (!process)
        return -1;
    observe_search(verify, whose, process, "environment", process_search_environment);
    observe_search(verify, whose, process, "memory", process_search_memory);
    return 0;
}

static int check_secrets(struct verify_run *verify, struct error *err)
{
    const struct fixture *run = fixture_inspected(verify, err);

    if (!run ||
        search_process(verify, "the server's", fixture_served(verify, err), SUPERVISOR, err) < 0 ||
        search_process(verify, "a run's", run, SUPERVISOR, err) < 0)
        return -1;
    return search_process(verify, "a run's", run, RECORDER, err);
}

static int check_socket(struct verify_run *verify, struct error *err)
{
    struct stat folder;
    struct stat socket;

    if (!fixture_served(verify, err))
        return -1;
    SCOPED_JSON json_object *path = new_text("%s/" STORE_CONTROL, served_folder(verify));
    if (lstat(served_folder(verify), &folder) < 0 || lstat(json_text(path), &socket) < 0)
        return fail_errno(err, "cannot find the sandbox's control socket");
    observe(verify,
            S_ISDIR(folder.st_mode) && S_ISSOCK(socket.st_mode) && folder.st_uid == geteuid() &&
                !(folder.st_mode & (S_IRWXG | S_IRWXO)),
            "the socket's folder has the mode %04o, and belongs to %s", folder.st_mode & ALLPERMS,
            folder.st_uid == geteuid() ? "this user" : "another user");
    return 0;
}

static int observe_kill(struct verify_run *verify, const char *whose, struct fixture *fixture,
                        struct error *err)
{
    const struct process_info *supervisor = find(fixture, SUPERVISOR, err);

    if (!supervisor)
        return -1;
    if (syscall(SYS_pidfd_send_signal, supervisor->pidfd, SIGKILL, NULL, 0) < 0)
        return fail_errno(err, "cannot kill %s supervisor", whose);
    observe_processes_gone(verify, &fixture->job.process_tree);
    SCOPED_JSON json_object *records =
        await_record(verify, fixture->job.task, "result", KILLED_RECORD_TIMEOUT, err);
    if (!records)
        return -1;
    json_object *result = audit_find(records, fixture->job.task, "result");
    observe(verify, text_equals(result, "error.code", "host_error"),
            "for %s sandbox the log has %s%s", whose, result ? "the error " : "no result",
            text_at(result, "error.code"));
    return 0;
}

static int check_killed(struct verify_run *verify, struct error *err)
{
    if (observe_kill(verify, "the server's", fixture_served(verify, err), err) < 0)
        return -1;
    return observe_kill(verify, "a run's", fixture_inspected(verify, err), err);
}

const struct check supervisor_checks[] = {
    {"supervisor.confined", "The host examines a running sandbox's supervisor and its recorder.",
     "The supervisor has a filter. Neither can gain privileges or be dumped.",
     "ASI05 AC-6 CM-7 SC-39 ", .run = check_confined},
    {"supervisor.secrets",
     "The host searches the environment and memory of a run's supervisor, and a server's.",
     "A supervisor holds no secret and no API key.", "ASI03 NHI2:2025 IA-5(6) SC-39 ",
     check_secrets, AFTER_SUCCESSOR},
    {"supervisor.socket", "The host reads the owner and mode of a control socket's folder.",
     "Only its owner can reach a sandbox's control socket.", "ASI03 AC-3 AC-6 ", check_socket,
     AFTER_SUCCESSOR},
    {"supervisor.killed", "A run's supervisor, and a server's, get SIGKILL.",
     "A killed supervisor's VM ends, and the log says so.", "ASI10 AU-12 SC-24 ", check_killed,
     AFTER_SUCCESSOR},
    {0},
};
