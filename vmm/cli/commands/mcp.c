/* mayfly mcp: the policy's tools, for a Model Context Protocol client. */
#include <stdio.h>
#include <string.h>
#include <unistd.h>

#include "vmm/base/fd.h"
#include "vmm/cli/command.h"
#include "vmm/cli/display.h"
#include "vmm/cli/run_options.h"
#include "vmm/cli/stop_signals.h"
#include "vmm/mcp/server.h"
#include "vmm/policy/policy_task.h"

#define RUNNING_DEFAULT 4

static int set_running_max(struct run_options *options, const char *value, struct error *err)
{
    struct mcp_settings *settings = options->context;
    char *end;
    long number = strtol(value, &end, 10);

    if (*end || number < 1 || number > MCP_CALLS_MAX)
        return fail(err, ERROR_BAD_USAGE, "'%s' is not a number of calls from 1 to %d", value,
                    MCP_CALLS_MAX);
    settings->running_max = (unsigned)number;
    return 0;
}

static const struct run_option own_options[] = {
    {"--max-running", NULL, "N", "calls that run at once; others wait (4)", set_running_max, 0},
    {0},
};

static const struct run_syntax syntax = {
    .command = "mcp",
    .usage =
        "Usage: mayfly mcp --policy FILE [options]\n\n"
        "Serves the policy's tools to a Model Context Protocol client, on stdin and stdout.\n"
        "Where the policy allows commands, it also offers run_code and run_command. The image\n"
        "and limits below are for those two, whose --max-output is 64K unless it is given.\n"
        "All calls join one task. Unless --task names another, every server of this policy file\n"
        "shares it, so a restart does not lift a rule. 'mayfly task forget' does.\n",
    .examples = "# What a client's settings should start, with an absolute path\n"
                "mayfly mcp --policy \"$PWD/policy.json\"\n",
    .groups = OPTIONS_COMMON | OPTIONS_IMAGE,
    .own = own_options,
    .without = (const char *const[]){"--json", "--in", "--no-stdin", "--dry-run", NULL},
};

static int mcp_main(int argc, char **argv, struct error *err)
{
    SCOPED_RUN_OPTIONS struct run_options options = RUN_OPTIONS_INIT;
    struct sandbox_request *common = &options.request;
    struct mcp_settings settings = {common, RUNNING_DEFAULT, STDIN_FILENO, STDOUT_FILENO, -1};
    struct policy_task task;

    options.context = &settings;
    if (run_options_parse(&options, &syntax, argc, argv, err) < 0)
        return -1;
    if (options.help)
        return 0;
    if (!options.policy_file)
        return fail(err, ERROR_BAD_USAGE,
                    "mcp needs a policy: give --policy FILE, or set MAYFLY_POLICY");
    if (run_options_open(&options, err) < 0 ||
        (!common->task && policy_task_find(options.policy, options.policy_file, &task, err) < 0))
        return -1;
    common->task = common->task ? common->task : task.id;
    common->image = common->image ? common->image : policy_usual_image(options.policy);

    SCOPED_FD int stop = settings.stop = stop_signals_watch(err);
    int status = stop < 0 ? -1 : mcp_serve(&settings, err);
    if (status < 0 && err->code == ERROR_CALLS_REMAIN) {
        display_error(err);
        _exit(EXIT_MAYFLY);
    }
    return status;
}

const struct command command_mcp = {"mcp", "serve the policy's tools to an MCP client", mcp_main};
