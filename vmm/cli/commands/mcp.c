/* mayfly mcp: the policy's tools, for a Model Context Protocol client. */
#include <stdio.h>
#include <string.h>
#include <unistd.h>

#include "vmm/base/fd.h"
#include "vmm/cli/command.h"
#include "vmm/cli/display.h"
#include "vmm/cli/resume.h"
#include "vmm/cli/run_options.h"
#include "vmm/cli/stop_signals.h"
#include "vmm/mcp/client.h"
#include "vmm/mcp/stdio.h"
#include "vmm/policy/policy_task.h"

static unsigned running_max;

static int read_running_max(void *count, const char *value, struct error *err)
{
    return option_parse_number(value, 1, MCP_CALLS_MAX, count, err);
}

static int mcp_main(const struct command *command, char **argv, struct error *err)
{
    SCOPED_RUN_OPTIONS struct run_options options = RUN_OPTIONS_INIT;
    struct sandbox_request *common = &options.request;
    struct policy_task task;

    if (run_options_parse(&options, command, FOR_MCP, argv, err) < 0)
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

    struct mcp_stdio settings = {common, running_max, STDIN_FILENO, STDOUT_FILENO,
                                 .wake = resume_options.order};
    SCOPED_FD int stop = settings.stop = stop_signals_watch(err);
    int status = stop < 0 ? -1 : mcp_serve_stdio(&settings, err);
    if (status < 0 && err->code == ERROR_CALLS_REMAIN) {
        display_error(err);
        _exit(EXIT_MAYFLY);
    }
    return status;
}

const struct command command_mcp = {
    .name = "mcp",
    .summary = "serve the policy's tools to an MCP client",
    .usage = "--policy FILE [options]",
    .description =
        "Serves the policy's tools to a Model Context Protocol client, on stdin and stdout.\n"
        "Where the policy allows commands, it also offers run_code and run_command. Where it\n"
        "grants sessions, it offers shell and file tools, in a sandbox that ends with this "
        "server.\n"
        "The image and limits below are for all those, whose --max-output is 64K unless given.\n"
        "All calls join one task. Unless --task names another, every server of this policy file\n"
        "shares it, so a restart does not lift a rule. 'mayfly task forget' does.\n",
    .examples = "# What a client's settings should start, with an absolute path\n"
                "mayfly mcp --policy \"$PWD/policy.json\"\n",
    .options = OPTIONS({"--max-running N", read_running_max, &running_max,
                        "calls that run at once; others wait", "4"}),
    .main = mcp_main,
};
