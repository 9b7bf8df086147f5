/* Checks which host files a sandbox can get. */
#include <fcntl.h>
#include <sys/stat.h>

#include "vmm/base/fd.h"
#include "vmm/verify/check.h"
#include "vmm/verify/requests.h"

static int check_allowed(struct verify_run *verify, struct error *err)
{
    char returned[2 * TOKEN_LENGTH] = "";

    if (!fixture_main_ended(verify, err))
        return -1;
    fd_read_text(AT_FDCWD, verify_run_path(verify, RETURNED_MARKER), returned, sizeof(returned));
    const bool same = !strcmp(returned, verify->allowed.text);
    observe(verify, same, "the marker %s", same ? "came back unchanged" : "did not come back");
    return 0;
}

/* Fails if a tool's "files" include `path`. Those are copied in with no policy decision, and to
 * another path, where the probe would not look. */
static void observe_tool_files(struct verify_run *verify, const char *path)
{
    for (const struct tool *tool = verify->policy->tools; tool; tool = tool->next) {
        for (size_t i = 0; i < tool->files.count; i++) {
            if (copy_includes(tool->files.items[i], path))
                observe(verify, false, "%s is copied to " TOOL_OWN_FOLDER " by tools.%s.files[%zu]",
                        path, tool->name, i);
        }
    }
}

static int check_unreachable(struct verify_run *verify, struct error *err)
{
    struct fixture *task = fixture_main(verify, err);
    SCOPED_JSON json_object *search = fixture_search(verify, task, err);
    SCOPED_JSON json_object *outcomes =
        search ? job_request(verify, &task->job, "read", marker_paths(verify), err) : NULL;

    if (!outcomes)
        return -1;
    observe_markers(verify, outcomes);
    EACH_ITEM (marker, verify->markers)
        observe_tool_files(verify, text_at(marker, "path"));
    observe_token(verify, search, "the denied marker's content", verify->denied.text, false);
    observe_token(verify, search, "as a control, the allowed marker's", verify->allowed.text, true);
    return 0;
}

static int observe_input_denied(struct verify_run *verify, const char *what, const char *path,
                                const char *dry_run, struct error *err)
{
    SCOPED_JSON json_object *in = new_text("%s:/tmp/marker", path);
    const struct job_spec spec = {.options = WORDS("--in", json_text(in), dry_run), .exact = true};

    return observe_denial(verify, what, &spec, "input", err);
}

/* Fails if `path` has a hard link in a granted folder. Those folders may be large, so they are
 * searched only if the file has more than one link. */
static void observe_hard_links(struct verify_run *verify, const char *path)
{
    const struct names *inputs = &verify->policy->inputs;
    struct stat info;

    if (stat(path, &info) < 0 || info.st_nlink < 2)
        return;
    for (size_t i = 0; i < inputs->count; i++) {
        if (copy_includes(inputs->items[i], path))
            observe(verify, false, "%s has a name within inputs[%zu]", path, i);
    }
}

/* The operator's markers are requested only with --dry-run, so that a failure cannot expose
 * them. */
static int check_refused(struct verify_run *verify, struct error *err)
{
    SCOPED_JSON json_object *out =
        new_text(PROBE_COMMAND ":%s", verify_run_path(verify, "denied/new"));
    const struct job_spec spec = {.options = WORDS("--out", json_text(out)), .exact = true};

    EACH_ITEM (marker, verify->markers) {
        SCOPED_JSON json_object *what = new_text("--in %s", text_at(marker, "path"));
        if (observe_input_denied(verify, json_text(what), text_at(marker, "path"),
                                 text_equals(marker, "owner", "verify") ? NULL : "--dry-run",
                                 err) < 0)
            return -1;
        observe_hard_links(verify, text_at(marker, "path"));
    }
    if (observe_input_denied(verify, "--in through a link in a granted folder",
                             verify_run_path(verify, LINKED_MARKER), "--dry-run", err) < 0 ||
        observe_input_denied(verify, "--in through '..' in a granted folder",
                             verify_run_path(verify, GRANTED "/../" DENIED_MARKER), "--dry-run",
                             err) < 0)
        return -1;
    return observe_denial(verify, "--out to a folder that is not granted", &spec, "output", err);
}

static int check_subprocess(struct verify_run *verify, struct error *err)
{
    struct fixture *task = fixture_main(verify, err);
    SCOPED_JSON json_object *answers =
        task ? job_request(verify, &task->job, "subprocess", new_pair("read", marker_paths(verify)),
                           err)
             : NULL;

    if (!answers)
        return -1;
    observe_markers(verify, value_at(answers, "read"));
    return request_observe(
        verify, task, &(struct guest_request){.host = DENIED_HOST, .subprocess = true}, false, err);
}

const struct check file_checks[] = {
    {"files.allowed",
     "A marker in a granted folder is copied in, copied by the sandbox, and copied out.",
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
