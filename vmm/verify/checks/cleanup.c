/* Nothing of a task outlives it. */
#include <dirent.h>
#include <fnmatch.h>
#include <poll.h>

#include "vmm/base/fd.h"
#include "vmm/base/pathname.h"
#include "vmm/base/reserve.h"
#include "vmm/engine/kvm_host.h"
#include "vmm/engine/libvirt/folder.h"
#include "vmm/verify/check.h"

/* The kernel kills them at once, but a busy host takes time to free a guest's memory. */
#define DYING_TIME (20 * SECOND)

static bool is_meant_to_stay(struct trial *trial, const char *path)
{
    for (const char *const *kept = WORDS(("./" GRANTED), "./tasks", "./templates", "./libvirt",
                                         ("./" KVM_VERDICT_FILE), ("./" RESERVE_FILE));
         *kept; kept++) {
        if (pathname_is_within(path, trial_path(trial, *kept)))
            return true;
    }
    return json_get_flag(trial->listing, path);
}

static void add_domain_folders(json_object *left, pid_t supervisor)
{
    SCOPED_JSON json_object *pattern = new_text(FOLDER_PREFIX "%d-*", supervisor);
    DIR *listing = opendir(folder_parent());

    /* cppcheck-suppress readdirCalled ; the stream is not shared */
    for (const struct dirent *entry; listing && (entry = readdir(listing));) {
        if (!fnmatch(json_text(pattern), entry->d_name, 0))
            json_append_text(left, entry->d_name);
    }
    if (listing)
        closedir(listing);
}

static void observe_remains(struct trial *trial, const struct job *job)
{
    const struct family *family = &job->family;
    const int64_t deadline = clock_now() + DYING_TIME;
    SCOPED_JSON json_object *living = json_new_array();
    SCOPED_JSON json_object *left = json_new_array();

    for (size_t i = 0; i < family->count; i++) {
        if (fd_wait(family->members[i].pidfd, POLLIN, deadline) < 0)
            json_append_text(living, family->members[i].name);
    }
    SCOPED_JSON json_object *files = trial_list_files(trial, ".");
    json_object_object_foreach (files, path, listed) {
        (void)listed;
        if (!is_meant_to_stay(trial, path))
            json_append_text(left, pathname_last(path));
    }
    if (!strcmp(trial->engine, "libvirt"))
        add_domain_folders(left, job->process.pid);
    SCOPED_JSON json_object *processes = new_joined(living, ", ");
    SCOPED_JSON json_object *names = new_joined(left, ", ");
    observe(trial, family->count > 0 && item_count(living) == 0,
            "of its %zu processes, %s remained", family->count,
            item_count(living) ? json_text(processes) : "none");
    observe(trial, item_count(left) == 0, "in the state and temporary folders it left %s",
            item_count(left) ? json_text(names) : "no file");
}

static int check_normal(struct trial *trial, struct error *err)
{
    const struct subject *task = subject_main_ended(trial, err);
    SCOPED_JSON json_object *records = task ? trial_read_audit(trial, err) : NULL;

    if (!records)
        return -1;
    observe_remains(trial, &task->job);
    const bool recorded = audit_find(records, task->job.task, "teardown") != NULL;
    observe(trial, recorded, "its teardown is %s", recorded ? "on record" : "not on record");
    return 0;
}

static int check_killed(struct trial *trial, struct error *err)
{
    struct subject *task = subject_neighbour(trial, err);

    if (!task)
        return -1;
    child_destroy(&task->job.process);
    observe_remains(trial, &task->job);
    return 0;
}

const struct check cleanup_checks[] = {
    {"cleanup.killed", "A running task's supervisor gets SIGKILL.",
     "A killed task leaves no process or file.", "ASI10 NHI1:2025 SC-4 ", .run = check_killed},
    {"cleanup.normal", "A task ends by itself.", "A finished task leaves no process or file.",
     "NHI1:2025 SC-4 ", check_normal, AFTER_MAIN},
    {0},
};
