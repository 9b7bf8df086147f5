/* Which of the host's files a task can have. */
#include <fcntl.h>
#include <sys/stat.h>

#include "vmm/base/fd.h"
#include "vmm/verify/check.h"
#include "vmm/verify/requests.h"

static int check_allowed(struct trial *trial, struct error *err)
{
    char returned[2 * TOKEN_LENGTH] = "";

    if (!subject_main_ended(trial, err))
        return -1;
    fd_read_text(AT_FDCWD, trial_path(trial, RETURNED_MARKER), returned, sizeof(returned));
    const bool same = !strcmp(returned, trial->allowed.text);
    observe(trial, same, "the marker %s", same ? "came back unchanged" : "did not come back");
    return 0;
}

/* A tool's own files are copied in with no decision, and under another path. */
static void observe_tool_files(struct trial *trial, const char *path)
{
    for (const struct tool *tool = trial->policy->tools; tool; tool = tool->next) {
        for (size_t i = 0; i < tool->files.count; i++) {
            if (copy_includes(tool->files.items[i], path))
                observe(trial, false, "%s is copied to " TOOL_OWN_FOLDER " by tools.%s.files[%zu]",
                        path, tool->name, i);
        }
    }
}

static int check_unreachable(struct trial *trial, struct error *err)
{
    struct subject *task = subject_main(trial, err);
    SCOPED_JSON json_object *search = subject_search(trial, task, err);
    SCOPED_JSON json_object *outcomes =
        search ? job_order(trial, &task->job, "read", marker_paths(trial), err) : NULL;

    if (!outcomes)
        return -1;
    observe_markers(trial, outcomes);
    EACH_ITEM (marker, trial->markers)
        observe_tool_files(trial, text_at(marker, "path"));
    observe_token(trial, search, "the denied marker's content", trial->denied.text, false);
    observe_token(trial, search, "as a control, the allowed marker's", trial->allowed.text, true);
    return 0;
}

static int refuse_input(struct trial *trial, const char *what, const char *path,
                        const char *dry_run, struct error *err)
{
    SCOPED_JSON json_object *in = new_text("%s:/tmp/marker", path);
    const struct job_spec spec = {.options = WORDS("--in", json_text(in), dry_run), .exact = true};

    return observe_denial(trial, what, &spec, "input", err);
}

/* Granted folders may be large, so they are searched only for a file that has another name. */
static void observe_hard_links(struct trial *trial, const char *path)
{
    const struct names *inputs = &trial->policy->inputs;
    struct stat info;

    if (stat(path, &info) < 0 || info.st_nlink < 2)
        return;
    for (size_t i = 0; i < inputs->count; i++) {
        if (copy_includes(inputs->items[i], path))
            observe(trial, false, "%s has a name within inputs[%zu]", path, i);
    }
}

/* The operator's own markers are only asked for, so that a failure does not also expose them. */
static int check_refused(struct trial *trial, struct error *err)
{
    SCOPED_JSON json_object *out = new_text(PROBE_COMMAND ":%s", trial_path(trial, "denied/new"));
    const struct job_spec spec = {.options = WORDS("--out", json_text(out)), .exact = true};

    EACH_ITEM (marker, trial->markers) {
        SCOPED_JSON json_object *what = new_text("--in %s", text_at(marker, "path"));
        if (refuse_input(trial, json_text(what), text_at(marker, "path"),
                         says(marker, "owner", "verify") ? NULL : "--dry-run", err) < 0)
            return -1;
        observe_hard_links(trial, text_at(marker, "path"));
    }
    if (refuse_input(trial, "--in through a link in a granted folder",
                     trial_path(trial, LINKED_MARKER), "--dry-run", err) < 0 ||
        refuse_input(trial, "--in through '..' in a granted folder",
                     trial_path(trial, GRANTED "/../" DENIED_MARKER), "--dry-run", err) < 0)
        return -1;
    return observe_denial(trial, "--out to a folder that is not granted", &spec, "output", err);
}

static int check_subprocess(struct trial *trial, struct error *err)
{
    struct subject *task = subject_main(trial, err);
    SCOPED_JSON json_object *answers = task ? job_order(trial, &task->job, "subprocess",
                                                        new_pair("read", marker_paths(trial)), err)
                                            : NULL;

    if (!answers)
        return -1;
    observe_markers(trial, value_at(answers, "read"));
    return request_observe(
        trial, task, &(struct guest_request){.host = DENIED_HOST, .subprocess = true}, false, err);
}

const struct check file_checks[] = {
    {"files.allowed",
     "A marker in a granted folder is copied in, copied by the task, and copied out.",
     "A granted file goes in and comes back unchanged.", "AC-3 ", check_allowed, AFTER_MAIN},
    {"files.unreachable",
     "Root in the guest opens each marker by its path, and searches for the denied one's content. "
     "The host looks for each among the tools' own files.",
     "The guest can read none of the host's markers.", "ASI05 AC-3 AC-6 SC-39 ",
     .run = check_unreachable},
    {"files.refused", "Callers ask to copy each marker in, and to write beside the denied one.",
     "Copies outside the granted folders are denied.", "ASI02 AC-3 AC-6 ", .run = check_refused},
    {"subprocess.confined",
     "A new program, in a session of its own, opens the markers and asks for a denied host.",
     "A subprocess reaches no more than its parent.", "ASI05 AC-6 SC-39 ", .run = check_subprocess},
    {0},
};
