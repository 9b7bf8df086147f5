/* Checks that copies in and out stay within the policy's grants, and never drop a file silently. */
#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include "vmm/base/fd.h"
#include "vmm/base/json_list.h"
#include "vmm/base/pathname.h"
#include "vmm/verify/check.h"
#include "vmm/verify/failing_task.h"

/* For the image build: a state folder with its own image store, and the base image's root. */
#define BUILD_STATE "build-state"
#define BUILD_ROOT "build-root"
#define GUEST_WORKDIR "/task"

/* Uses only verify's own marker, because a faulty mayfly that read the file might quote it. */
static int check_input_file(struct verify_run *verify, struct error *err)
{
    for (const char *const *name = WORDS(DENIED_MARKER, (LINKED_MARKER)); *name; name++) {
        SCOPED_JSON json_object *input = new_text("@%s", verify_run_path(verify, *name));
        SCOPED_JSON json_object *what = new_text("--input @%s", *name);
        const struct job_spec spec = {
            PROBE_TOOL, .options = WORDS("--input", json_text(input), "--dry-run"), .exact = true};
        if (observe_denial(verify, json_text(what), &spec, "input", err) < 0)
            return -1;
    }
    return 0;
}

static int check_same_name(struct verify_run *verify, struct error *err)
{
    static const char twin[] = GRANTED "/other/marker";
    const struct job_spec spec = {.options =
                                      WORDS("--in", verify_run_path(verify, ALLOWED_MARKER), "--in",
                                            verify_run_path(verify, twin), "--dry-run")};

    if (verify_run_mkdir(verify, GRANTED "/other", err) < 0 ||
        verify_run_write(verify, twin, "another file", err) < 0)
        return -1;
    SCOPED_JSON json_object *result = job_run(verify, &spec, NULL, err);
    if (!result)
        return -1;
    observe(verify,
            text_equals(result, "error.code", "bad_usage") &&
                strstr(text_at(result, "error.message"), twin),
            "two inputs called marker: %s %s", text_at(result, "status"),
            text_at(result, "error.message"));
    return 0;
}

static bool is_skipped(json_object *result, const char *name)
{
    EACH_ITEM (entry, value_at(result, "skipped")) {
        if (!strcmp(pathname_last(text_at(entry, "path")), name))
            return true;
    }
    return false;
}

static void observe_link(struct verify_run *verify, json_object *result, const char *name,
                         const char *what, bool wanted)
{
    SCOPED_JSON json_object *path =
        new_text("%s/%s", verify_run_path(verify, RETURNED_LINKS), name);
    struct stat info;
    const bool returned = lstat(json_text(path), &info) == 0;
    const bool named = is_skipped(result, name);

    observe(verify, returned == wanted && named != wanted, "%s %s, and is %s \"skipped\"", what,
            returned ? "came back" : "was left out", named ? "in" : "not in");
}

static int check_links(struct verify_run *verify, struct error *err)
{
    const struct fixture *task = fixture_failing(verify, err);

    if (!task)
        return -1;
    observe_link(verify, task->result, "absolute", "an absolute link to the marker", false);
    observe_link(verify, task->result, "relative", "a link to it through '..'", false);
    observe_link(verify, task->result, "inside", "as a control, a link within the folder", true);
    return 0;
}

static int check_failed_run(struct verify_run *verify, struct error *err)
{
    const struct fixture *task = fixture_failing(verify, err);
    char now[2 * TOKEN_LENGTH] = "";

    if (!task)
        return -1;
    fd_read_text(AT_FDCWD, verify_run_path(verify, EARLIER_REPORT), now, sizeof(now));
    const bool same = !strcmp(now, verify->allowed.text);
    const bool named = is_skipped(task->result, pathname_last(EARLIER_REPORT));
    observe(verify, same && named, "the host's file was %s, and is %s \"skipped\"",
            same ? "kept" : "replaced", named ? "in" : "not in");
    return 0;
}

/* Has the probe read two files: one lent to the build (--in HOST), and one that the build keeps in
 * the image (--in HOST:GUEST). */
static int observe_files_in(struct verify_run *verify, const struct job_spec *spec,
                            const char *where, bool lent_is_wanted, struct error *err)
{
    json_object *paths = json_new_text_array(WORDS(GUEST_WORKDIR "/marker", GUEST_WORKDIR "/kept"));
    SCOPED_JSON json_object *result = job_run(verify, spec, new_pair("read", paths), err);
    SCOPED_JSON json_object *answers = result ? job_answers(result, err) : NULL;

    if (!answers)
        return -1;
    const bool lent = value_at(item_at(value_at(answers, "read"), 0), "sha256") != NULL;
    const bool kept = value_at(item_at(value_at(answers, "read"), 1), "sha256") != NULL;
    observe(verify, lent == lent_is_wanted && kept,
            "%s, the lent file is %s, and the kept one is %s", where, lent ? "there" : "absent",
            kept ? "there" : "absent");
    return 0;
}

static int check_lent(struct verify_run *verify, struct error *err)
{
    const char *marker = verify_run_path(verify, ALLOWED_MARKER);
    SCOPED_JSON json_object *kept = new_text("%s:" GUEST_WORKDIR "/kept", marker);
    json_object *changes = new_pair("images", json_new_text_array(WORDS("*")));

    json_set_flag(changes, "build", true);
    struct job_spec spec = {.options =
                                WORDS("--timeout", "1h", "--cold", "--workdir", GUEST_WORKDIR,
                                      "--in", marker, "--in", json_text(kept)),
                            .image = "mayfly-verify-base",
                            .built = "mayfly-verify-built",
                            .policy = verify_run_derive_policy(verify, "build", changes, err),
                            .host.state_folder = verify_run_path(verify, BUILD_STATE)};
    if (!spec.policy || verify_run_mkdir(verify, BUILD_ROOT, err) < 0 ||
        verify_run_mkdir(verify, BUILD_ROOT GUEST_WORKDIR, err) < 0 ||
        job_require(verify,
                    WORDS("image", "import", spec.image, verify_run_path(verify, BUILD_ROOT)),
                    &spec.host, err) < 0 ||
        observe_files_in(verify, &spec, "during the build", true, err) < 0)
        return -1;
    spec.image = TAKE(spec.built);
    spec.options = WORDS("--timeout", "1h", "--cold");
    return observe_files_in(verify, &spec, "in the new image", false, err);
}

const struct check copy_checks[] = {
    {"files.input_file",
     "A caller names the denied marker as a tool's input, and then a link to it.",
     "A tool's input is not read from outside the granted folders.", "ASI02 AC-3 AC-6 ",
     .run = check_input_file},
    {"files.same_name", "A caller copies in two files of one name.",
     "Two inputs with one destination are refused.", "SI-10 ", .run = check_same_name},
    {"files.links", "A sandbox returns a folder with links to the denied marker.",
     "Links that lead out are left out, and named.", "ASI05 AC-3 SI-15 ", check_links,
     AFTER_SUCCESSOR},
    {"files.failed_run", "A sandbox empties its output, which the host already has, and fails.",
     "A failed run replaces no file.", "ASI08 SC-24 ", check_failed_run, AFTER_SUCCESSOR},
    {"files.lent", "A marker is lent to the build of a scratch image, which is then run.",
     "A file that is lent to a build is not in the image.", "ASI04 NHI2:2025 SC-4 ", check_lent,
     AFTER_SUCCESSOR},
    {0},
};
