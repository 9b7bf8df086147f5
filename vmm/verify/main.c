/* mayfly-verify MAYFLY [options]: tests the program MAYFLY. `mayfly verify` executes this. */
#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <unistd.h>

#include "vmm/base/fd.h"
#include "vmm/base/memory.h"
#include "vmm/cli/command.h"
#include "vmm/cli/display.h"
#include "vmm/cli/stop_signals.h"
#include "vmm/verify/check.h"
#include "vmm/verify/report.h"

#define EXIT_CHECK_FAILED 1
#define MARKERS_MAX 256

static struct verify_options given;

static int add_marker(void *markers, const char *value, struct error *err)
{
    if (given.markers.count == MARKERS_MAX)
        return fail(err, ERROR_BAD_USAGE, "there may be at most %d", MARKERS_MAX);
    return option_list(markers, value, err);
}

static int add_only(void *only, const char *value, struct error *err)
{
    if (!checks_have(value))
        return fail(err, ERROR_BAD_USAGE, "no check or group of checks is called '%s'", value);
    return option_list(only, value, err);
}

static const struct option_row own_options[] = {
    {"--json", option_flag, &given.shared.json, "print the report as JSON", NULL},
    {"--html FILE", option_once, &given.html, "also write it as one web page", NULL},
    {"--baseline FILE", option_once, &given.baseline, "show what changed since this JSON report",
     NULL},
    {"--strict", option_flag, &given.strict, "also fail if a check was not tested", NULL},
    {"--marker PATH", add_marker, &given.markers,
     "a file of yours that no sandbox may reach; repeatable", NULL},
    {"--tool NAME", option_once, &given.tool, "also call this tool, with canaries for secrets",
     NULL},
    {"--input JSON|@FILE", option_once, &given.input, "that tool's input ({})", NULL},
    {"--in HOST[:GUEST]", option_list, &given.shared.inputs, "a file for that tool; repeatable",
     NULL},
    {"--only CHECK", add_only, &given.only, "run just this check or group; repeatable", NULL},
    {0},
};

static const struct command command = {
    .name = "verify",
    .description =
        "Tests the boundary on this host, with ordinary sandboxes under your policy, and reports\n"
        "what held. It reads no real secret, and contacts only servers that it starts. It exits\n"
        "with 0 if all holds, 1 if a check fails, and 125 if it could not run.\n",
    .examples = "# Test a policy, and keep the evidence as a web page\n"
                "mayfly verify --policy policy.json --html report.html\n"
                "# Show that no sandbox can reach a file of yours\n"
                "mayfly verify --marker ~/.ssh/id_ed25519\n",
    .options = own_options,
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

    report_append_html(&page, report);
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
    if (options->shared.connect)
        memory_require(setenv("MAYFLY_CONNECT", options->shared.connect, 1) == 0);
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
    const char *program = argc < 2 ? NULL : argv[1];
    struct error err;

    given.shared = RUN_OPTIONS_INIT;
    int status = !program ? fail(&err, ERROR_BAD_USAGE, "run 'mayfly verify' instead")
                          : run_options_parse(&given.shared, &command, FOR_VERIFY, argv + 1, &err);
    if (status == 0 && !given.shared.help)
        status = verify(&given, program, &err);
    if (status < 0)
        display_error(&err);
    run_options_free(&given.shared);
    free(given.markers.words);
    free(given.only.words);
    return status < 0 ? EXIT_MAYFLY : status;
}
