/* mayfly exec: one command in a sandbox that is running. */
#include "vmm/sandbox/store.h"

#include <unistd.h>

#include "vmm/cli/command.h"
#include "vmm/cli/run_console.h"

static bool detach;
static bool interactive;

static int execute(struct run_options *options, struct sandbox_entry *entry,
                   struct sandbox_result *result, struct error *err)
{
    if (!*options->request.command)
        return fail(err, ERROR_BAD_USAGE,
                    "no command given: write 'mayfly exec SANDBOX -- COMMAND'");
    options->no_stdin |= detach;
    if (interactive && !options->no_stdin)
        options->request.io.input = STDIN_FILENO;
    options->request.within = entry;
    if (store_find(entry, options->operand, err) < 0 || run_console_prepare(options, err) < 0)
        return -1;
    options->request.detach = detach;
    run_console_within(options, result);
    return 0;
}

static int exec_main(const struct command *command, char **argv, struct error *err)
{
    SCOPED_ENTRY struct sandbox_entry entry = SANDBOX_ENTRY_NONE;
    SCOPED_RUN_OPTIONS struct run_options options = RUN_OPTIONS_INIT;
    SCOPED_RESULT struct sandbox_result result = {0};

    sandbox_result_init(&result);
    if (run_options_parse(&options, command, FOR_EXEC, argv, err) < 0 ||
        (!options.help && execute(&options, &entry, &result, err) < 0))
        sandbox_result_fail(&result, STATUS_ERROR, err);
    return options.help ? 0 : run_console_report(&options, &result);
}

const struct command command_exec = {
    .name = "exec",
    .summary = "run a command in a sandbox",
    .usage = "[options] SANDBOX [--] COMMAND [ARG...]",
    .description =
        "Runs COMMAND in a sandbox, which is named by its id, the start of its id, or its name.\n"
        "The exit status and the result are as for 'mayfly run'. If this command is interrupted,\n"
        "COMMAND is killed, and the sandbox carries on.\n",
    .examples = "# Run a command, and leave another in the background\n"
                "mayfly exec work -- python3 -V\n"
                "mayfly exec -d work -- python3 -m http.server\n"
                "# Open a shell\n"
                "mayfly exec -t work -- bash\n",
    .options = OPTIONS({"-d, --detach", option_flag, &detach,
                        "leave it running, with no timeout; see 'mayfly logs'", NULL},
                       {"-i, --interactive", option_flag, &interactive,
                        "read standard input even if it is a terminal", NULL}),
    .operands_min = 1,
    .operands_max = 1,
    .needs = "a SANDBOX, and then a command",
    .takes_command = true,
    .main = exec_main,
};
