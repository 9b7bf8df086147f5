/* mayfly run: one command in one VM. */
#include "vmm/cli/command.h"
#include "vmm/cli/run_console.h"

static int run_main(const struct command *command, char **argv, struct error *err)
{
    SCOPED_RUN_OPTIONS struct run_options options = RUN_OPTIONS_INIT;
    SCOPED_RESULT struct sandbox_result result = {0};

    sandbox_result_init(&result);
    if (run_options_parse(&options, command, FOR_RUN, argv, err) < 0)
        sandbox_result_fail(&result, STATUS_ERROR, err);
    else if (options.help)
        return 0;
    else
        run_console_start(&options, &result);
    return run_console_report(&options, &result);
}

const struct command command_run = {
    .name = "run",
    .summary = "run a command in a throwaway microVM",
    .usage = "[options] [--] COMMAND [ARG...]",
    .description =
        "Runs COMMAND, or else the image's own, in a microVM that is then thrown away.\n"
        "Exits with its status, or with 124 (timed out), 125 (mayfly refused or failed),\n"
        "126 (not executable), 127 (not found) or 128+N (signal N).\n",
    .examples = "# Copy a file in, and the result back\n"
                "mayfly run --in data.csv --out sorted.csv -- sort -o sorted.csv data.csv\n"
                "# Let a script edit a copy of a folder, and get what it changed\n"
                "mayfly run --in src --changes review -- sh -c 'sed -i s/old/new/ src/*'\n"
                "# Reach two hosts and no other\n"
                "mayfly run --allow pypi.org --allow files.pythonhosted.org -- pip install rich\n"
                "# Open a shell\n"
                "mayfly run -t -- bash\n",
    .takes_command = true,
    .main = run_main,
};
