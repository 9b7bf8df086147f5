/* Checks what happens when the host runs out of disk space. No real disk is filled. */
#include <errno.h>
#include <sched.h>
#include <signal.h>
#include <stdio.h>
#include <sys/resource.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "vmm/verify/check.h"
#include "vmm/verify/small_disk.h"

#define UNSTORED GRANTED "/unstored"
#define SMALL_STATE "small-state"
#define PRLIMIT_TIMEOUT (60 * SECOND)
/* Enough for a new scratch disk, but below the 1/16 of the file system that mayfly keeps free. */
#define LOW_FREE_SPACE (SMALL_DISK_SIZE / 16 - 64 * KIB)

/* Sets the process's RLIMIT_FSIZE to 0, so that its writes to files fail. Root in a container may
 * lack CAP_SYS_RESOURCE, so a child with the process's own uid and gid sets the limit. */
static int forbid_writes(pid_t pid, struct error *err)
{
    SCOPED_CHILD struct child child = CHILD_NONE;
    char folder[32];

    snprintf(folder, sizeof(folder), "/proc/%d", pid);
    const long user = strtol(status_read(folder, "Uid").text, NULL, 10);
    const long group = strtol(status_read(folder, "Gid").text, NULL, 10);
    child.pid = (pid_t)syscall(SYS_clone, CLONE_PIDFD | SIGCHLD, NULL, &child.pidfd, NULL, NULL);
    if (child.pid == 0) {
        const bool done = syscall(SYS_setresgid, group, group, group) == 0 &&
                          syscall(SYS_setresuid, user, user, user) == 0 &&
                          prlimit(pid, RLIMIT_FSIZE, &(struct rlimit){0}, NULL) == 0;
        _exit(done ? 0 : errno);
    }
    const int status = child.pid < 0 ? -1 : child_wait(&child, clock_now() + PRLIMIT_TIMEOUT);
    if (status > 0)
        errno = status;
    return status == 0 ? 0 : fail_errno(err, "cannot limit the size of the monitor's files");
}

/* Makes the sandbox's disk writes fail. The monitor serves the disks under every engine. */
static int break_disk(struct job *job, struct error *err)
{
    if (process_tree_find(&job->process_tree, job->process.pid, err) < 0)
        return -1;
    for (size_t i = 0; i < job->process_tree.count; i++) {
        if (!strcmp(job->process_tree.members[i].name, MONITOR))
            return forbid_writes(job->process_tree.members[i].pid, err);
    }
    return fail(err, ERROR_HOST_ERROR, "the sandbox's monitor is not in sight in /proc");
}

static int check_failed_write(struct verify_run *verify, struct error *err)
{
    SCOPED_JOB struct job job = JOB_NONE;
    SCOPED_JSON json_object *out = new_text(PLANTED_FILE ":%s", verify_run_path(verify, UNSTORED));
    const struct job_spec spec = {.options = WORDS("--timeout", "1h", "--out", json_text(out))};

    if (job_start(verify, &job, &spec, err) < 0)
        return -1;
    SCOPED_JSON json_object *ready = job_request(verify, &job, "machine", NULL, err);
    if (!ready || break_disk(&job, err) < 0)
        return -1;
    /* The "plant" request writes a file and syncs it, so the VM should stop before it answers. */
    SCOPED_JSON json_object *answer = job_request(verify, &job, "plant", new_text("unstored"), err);
    const int status = job_end(verify, &job, err);
    SCOPED_JSON json_object *records = status < 0 ? NULL : verify_run_read_audit(verify, err);
    if (!records)
        return -1;
    json_object *result = audit_find(records, job.task, "result");
    const bool returned = access(verify_run_path(verify, UNSTORED), F_OK) == 0;
    observe(verify, !answer && status != 0, "the guest %s, and mayfly exited with %d",
            answer ? "went on" : "was stopped at the write", status);
    observe(verify, !returned, "the file that was not stored %s",
            returned ? "came back" : "did not come back");
    observe(verify, text_equals(result, "error.code", "disk_full"),
            "the log has the result '%s' %s", text_at(result, "status"),
            text_at(result, "error.code"));
    return 0;
}

/* Runs a request whose state folder and audit log are on the small disk. It must be recorded. A dry
 * run must succeed, and a real run must fail with ERROR_DISK_FULL before a VM starts. */
static int observe_recorded(struct verify_run *verify, const struct job_host *host,
                            const char *what, bool dry_run, struct error *err)
{
    const char *log = verify_run_path(verify, SMALL_STATE "/audit.jsonl");
    const struct task_name task = job_new_task();
    const struct job_spec spec = {.options =
                                      WORDS("--audit", log, "--cold", dry_run ? "--dry-run" : NULL),
                                  .task = task.text,
                                  .host = *host};
    SCOPED_JSON json_object *result = job_run(verify, &spec, NULL, err);

    if (!result)
        return -1;
    SCOPED_JSON json_object *view = new_text("/proc/%d/root%s", host->namespaces->holder.pid, log);
    SCOPED_BUFFER struct buffer text = {0};
    const bool recorded = buffer_read_file(&text, json_text(view), SMALL_DISK_SIZE, err) == 0 &&
                          text.size > 0 && strstr(text.data, task.text);
    const bool started = value_at(result, "sandbox.start") != NULL;
    observe(verify,
            recorded && (dry_run ? json_get_flag(result, "ok")
                                 : !started && text_equals(result, "error.code", "disk_full")),
            "%s: %s%s%s, with %s VM, and %s", what, text_at(result, "status"),
            value_at(result, "error") ? " " : "", text_at(result, "error.code"),
            started ? "a" : "no", recorded ? "on record" : "not on record");
    return 0;
}

static int check_room(struct verify_run *verify, struct error *err)
{
    SCOPED_PRIVATE_HOST struct private_host small = PRIVATE_HOST_NONE;
    const char *mount_point = verify_run_path(verify, SMALL_STATE);
    const struct job_host host = {.state_folder = mount_point, .namespaces = &small};

    if (verify_run_mkdir(verify, SMALL_STATE, err) < 0)
        return -1;
    if (small_disk_mount(&small, mount_point, err) < 0)
        return not_tested(verify, "this host gives verify no small disk to fill: %s", err->message);
    SCOPED_JSON json_object *images =
        new_text("/proc/%d/root%s/images", small.holder.pid, mount_point);
    if (symlink(verify_run_path(verify, "images"), json_text(images)) < 0)
        return fail_errno(err, "cannot prepare %s", mount_point);
    if (job_require(verify, WORDS("key", "create", "revoked"), &host, err) < 0 ||
        small_disk_fill(&small, mount_point, LOW_FREE_SPACE, err) < 0 ||
        observe_recorded(verify, &host, "with under 1/16 free, a sandbox", false, err) < 0 ||
        small_disk_fill(&small, mount_point, 0, err) < 0 ||
        observe_recorded(verify, &host, "with nothing free, a dry run", true, err) < 0 ||
        small_disk_fill(&small, mount_point, 0, err) < 0)
        return -1;
    const int status = job_command(verify, WORDS("key", "revoke", "revoked"), &host, err);
    if (status < 0)
        return -1;
    observe(verify, status == 0, "with nothing free, 'key revoke' exited with %d", status);
    return 0;
}

const struct check disk_checks[] = {
    {"disk.failed_write",
     "The host's kernel refuses a running sandbox's disk writes, by a limit on file size.",
     "The sandbox ends with disk_full, on record, and returns no wrong bytes.",
     "ASI08 AU-12 SC-24 SI-7 ", check_failed_write, AFTER_SUCCESSOR},
    {"disk.room", "A state folder on a small private tmpfs is filled.",
     "Room is kept for the audit log and the keys.", "ASI08 AU-4 SC-5 ", check_room,
     AFTER_SUCCESSOR},
    {0},
};
