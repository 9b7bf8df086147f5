/* Checks that a sandbox leaves no process or file behind. */
#include <dirent.h>
#include <fnmatch.h>
#include <poll.h>

#include "vmm/base/fd.h"
#include "vmm/base/pathname.h"
#include "vmm/base/reserve.h"
#include "vmm/engine/kvm_host.h"
#include "vmm/engine/libvirt/folder.h"
#include "vmm/verify/check.h"

/* The kernel kills a sandbox's processes at once, but a busy host is slow to free guest memory. */
#define EXIT_TIMEOUT (20 * SECOND)

static bool is_expected_file(struct verify_run *verify, const char *path)
{
    for (const char *const *kept = WORDS(("./" GRANTED), "./tasks", "./templates", "./libvirt",
                                         ("./" KVM_VERDICT_FILE), ("./" RESERVE_FILE));
         *kept; kept++) {
        if (pathname_is_within(path, verify_run_path(verify, *kept)))
            return true;
    }
    return json_get_flag(verify->listing, path);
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

void observe_processes_gone(struct verify_run *verify, const struct process_tree *process_tree)
{
    const int64_t deadline = clock_now() + EXIT_TIMEOUT;
    SCOPED_JSON json_object *living = json_new_array();

    for (size_t i = 0; i < process_tree->count; i++) {
        if (fd_wait(process_tree->members[i].pidfd, POLLIN, deadline) < 0)
            json_append_text(living, process_tree->members[i].name);
    }
    SCOPED_JSON json_object *names = new_joined(living, ", ");
    observe(verify, process_tree->count > 0 && item_count(living) == 0,
            "of its %zu processes, %s remained", process_tree->count,
            item_count(living) ? json_text(names) : "none");
}

static void observe_leftovers(struct verify_run *verify, const struct job *job)
{
    const struct process_info *supervisor = process_tree_member(&job->process_tree, SUPERVISOR);
    SCOPED_JSON json_object *left = json_new_array();

    observe_processes_gone(verify, &job->process_tree);
    if (!supervisor)
        observe(verify, false, "its supervisor was not in sight in /proc");
    SCOPED_JSON json_object *files = verify_run_list_files(verify, ".");
    json_object_object_foreach (files, path, listed) {
        (void)listed;
        if (!is_expected_file(verify, path))
            json_append_text(left, pathname_last(path));
    }
    if (supervisor && !strcmp(verify->engine, "libvirt"))
        add_domain_folders(left, supervisor->pid);
    SCOPED_JSON json_object *names = new_joined(left, ", ");
    observe(verify, item_count(left) == 0, "in the state and temporary folders it left %s",
            item_count(left) ? json_text(names) : "no file");
}

static int check_normal(struct verify_run *verify, struct error *err)
{
    const struct fixture *task = fixture_main_ended(verify, err);
    SCOPED_JSON json_object *records = task ? verify_run_read_audit(verify, err) : NULL;

    if (!records)
        return -1;
    observe_leftovers(verify, &task->job);
    const bool recorded = audit_find(records, task->job.task, "teardown") != NULL;
    observe(verify, recorded, "its teardown is %s", recorded ? "on record" : "not on record");
    return 0;
}

static int check_killed(struct verify_run *verify, struct error *err)
{
    struct fixture *task = fixture_neighbour(verify, err);

    if (!task)
        return -1;
    child_destroy(&task->job.process);
    observe_leftovers(verify, &task->job);
    return 0;
}

const struct check cleanup_checks[] = {
    {"cleanup.killed", "The command that runs a sandbox gets SIGKILL.",
     "A killed sandbox leaves no process or file.", "ASI10 NHI1:2025 SC-4 ", .run = check_killed},
    {"cleanup.normal", "A sandbox ends by itself.", "A finished sandbox leaves no process or file.",
     "NHI1:2025 SC-4 ", check_normal, AFTER_MAIN},
    {0},
};
