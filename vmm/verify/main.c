/* mayfly-verify MAYFLY [options]: tests the program MAYFLY. `mayfly verify` executes this. */
#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <unistd.h>

#include "vmm/base/fd.h"
#include "vmm/cli/command.h"
#include "vmm/cli/display.h"
#include "vmm/cli/stop_signals.h"
#include "vmm/verify/check.h"
#include "vmm/verify/report.h"

#define EXIT_CHECK_FAILED 1
#define MARKERS_MAX 256

static int add_marker(struct run_options *shared, const char *value, struct error *err)
{
    struct verify_options *options = shared->context;

    if (options->markers.count == MARKERS_MAX)
        return fail(err, ERROR_BAD_USAGE, "there may be at most %d", MARKERS_MAX);
    return word_list_add(&options->markers, value, err);
}

static int add_only(struct run_options *shared, const char *value, struct error *err)
{
    struct verify_options *options = shared->context;

    if (!checks_have(value))
        return fail(err, ERROR_BAD_USAGE, "no check or group of checks is called '%s'", value);
    return word_list_add(&options->only, value, err);
}

static int set_strict(struct run_options *shared, const char *value, struct error *err)
{
    (void)value;
    (void)err;
    ((struct verify_options *)shared->context)->strict = true;
    return 0;
}

#define TEXT_SETTER(member)                                                                        \
    static int set_##member(struct run_options *shared, const char *value, struct error *err)      \
    {                                                                                              \
        struct verify_options *options = shared->context;                                          \
        if (options->member || !*value)                                                            \
            return fail(err, ERROR_BAD_USAGE, "it takes one value, which is not empty");           \
        options->member = value;                                                                   \
        return 0;                                                                                  \
    }

TEXT_SETTER(tool)
TEXT_SETTER(input)
TEXT_SETTER(html)
TEXT_SETTER(baseline)

static int set_json(struct run_options *shared, const char *value, struct error *err)
{
    (void)value;
    (void)err;
    shared->json = true;
    return 0;
}

static int add_input(struct run_options *shared, const char *value, struct error *err)
{
    return word_list_add(&shared->inputs, value, err);
}

static const struct run_option own_options[] = {
    {"--json", NULL, NULL, "print the report as JSON", set_json, 0},
    {"--html", NULL, "FILE", "also write it as one web page", set_html, 0},
    {"--baseline", NULL, "FILE", "show what changed since this JSON report", set_baseline, 0},
    {"--strict", NULL, NULL, "also fail if a check was not tested", set_strict, 0},
    {"--marker", NULL, "PATH", "a file of yours that no task may reach; repeatable", add_marker, 0},
    {"--tool", NULL, "NAME", "also call this tool, with canaries for secrets", set_tool, 0},
    {"--input", NULL, "JSON|@FILE", "that tool's input ({})", set_input, 0},
    {"--in", NULL, "HOST[:GUEST]", "a file for that tool; repeatable", add_input, 0},
    {"--only", NULL, "CHECK", "run just this check or group; repeatable", add_only, 0},
    {0},
};

static const struct run_syntax syntax = {
    .command = "verify",
    .usage =
        "Usage: mayfly verify [options]\n\n"
        "Tests the boundary on this host, with ordinary tasks under your policy, and reports\n"
        "what held. It reads no real secret, and contacts only servers that it starts. It exits\n"
        "with 0 if all holds, 1 if a check fails, and 125 if it could not run.\n",
    .examples = "# Test a policy, and keep the evidence as a web page\n"
                "mayfly verify --policy policy.json --html report.html\n"
                "# Show that no task can reach a file of yours\n"
                "mayfly verify --marker ~/.ssh/id_ed25519\n",
    .groups = OPTIONS_COMMON | OPTIONS_IMAGE,
    .own = own_options,
    .without = WORDS("--json", "--in", "--timeout", "--cpu-time", "--memory", "--disk", "--cpus",
                     "--max-output", "--no-stdin", "--cold", "--dry-run", "--task", "--label",
                     "--audit", "--audit-key", "--allow", "--secret"),
};

static int load_policy(struct verify_options *options, struct error *err)
{
    struct run_options *shared = &options->shared;

    if (!options->tool && (options->input || shared->inputs.count > 0))
        return fail(err, ERROR_BAD_USAGE, "--input and --in are for --tool, which is not given");
    if (options->input && !strcmp(options->input, "@-"))
        return fail(err, ERROR_BAD_USAGE, "--input cannot be standard input here: name a file");
    if (shared->policy_file && !(shared->policy = policy_load(shared->policy_file, err)))
        return -1;
    if (options->tool && !(shared->policy && policy_tool(shared->policy, options->tool)))
        return fail(err, ERROR_BAD_USAGE, "--tool needs a policy that has the tool '%s'",
                    options->tool);
    return 0;
}

static json_object *verify_boundary(const struct verify_options *options, const char *program,
                                    json_object *baseline, struct error *err)
{
    static const struct policy empty;
    const struct run_options *shared = &options->shared;
    SCOPED(verify_run_close)
    struct verify_run verify = {options,
                                program,
                                shared->policy ? shared->policy : &empty,
                                shared->request.image,
                                .image = IMAGE_NONE,
                                .interrupt = -1,
                                .folder_lock = -1};

    if (!verify.image_name)
        verify.image_name = policy_usual_image(verify.policy);
    /* A signal ends the checks, so that the scratch folder is still removed. */
    verify.interrupt = stop_signals_watch(err);
    if (verify.interrupt < 0 || verify_run_open(&verify, err) < 0 ||
        verify_run_write_policies(&verify, err) < 0 || verify_run_warm_up(&verify, err) < 0)
        return NULL;
    json_object *checks = checks_run(&verify, err);
    return checks ? report_make(&verify, checks, baseline) : NULL;
}

/* Writes the HTML report. The file is opened before the checks, so a bad path fails early. It is
 * truncated only here, so a failed verify run leaves an earlier report intact. */
static int write_page(int fd, const char *path, json_object *report, struct error *err)
{
    SCOPED_BUFFER struct buffer page = {0};

    if (report_append_html(&page, report, err) < 0)
        return -1;
    if ((ftruncate(fd, 0) < 0 && errno != EINVAL) || fd_write_all(fd, page.data, page.size) < 0)
        return fail_errno(err, "cannot write %s", path);
    return 0;
}

static int verify(struct verify_options *options, const char *program, struct error *err)
{
    SCOPED_JSON json_object *baseline = NULL;
    SCOPED_FD int page = -1;

    if (load_policy(options, err) < 0 ||
        (options->baseline && !(baseline = baseline_load(options->baseline, err))))
        return -1;
    /* Every mayfly that verify starts inherits this. */
    if (options->shared.connect && setenv("MAYFLY_CONNECT", options->shared.connect, 1) < 0)
        return fail_memory(err);
    if (options->html && (page = open(options->html, O_WRONLY | O_CREAT | O_CLOEXEC, 0666)) < 0)
        return fail_errno(err, "cannot write %s", options->html);
    SCOPED_JSON json_object *report = verify_boundary(options, program, baseline, err);
    if (!report)
        return -1;
    if (options->shared.json)
        display_json_indented(report);
    else
        report_print_text(report);
    if (fflush(stdout) != 0 || ferror(stdout))
        return fail_errno(err, "cannot write to standard output");
    if (page >= 0 && write_page(page, options->html, report, err) < 0)
        return -1;
    return json_get_flag(report, "ok") ? 0 : EXIT_CHECK_FAILED;
}

int main(int argc, char **argv)
{
    struct verify_options options = {.shared = RUN_OPTIONS_INIT};
    struct error err;

    options.shared.context = &options;
    int status = argc < 2 ? fail(&err, ERROR_BAD_USAGE, "run 'mayfly verify' instead")
                          : run_options_parse(&options.shared, &syntax, argc - 1, argv + 1, &err);
    if (status == 0 && !options.shared.help)
        status = verify(&options, argv[1], &err);
    if (status < 0)
        display_error(&err);
    run_options_free(&options.shared);
    free(options.markers.words);
    free(options.only.words);
    return status < 0 ? EXIT_MAYFLY : status;
}
