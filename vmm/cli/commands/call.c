/* mayfly call: runs one of the policy's tools. */
#include <string.h>
#include <unistd.h>

#include "vmm/cli/command.h"
#include "vmm/cli/run_console.h"

static const char *given_input;

/* Reads the value of --input. For @FILE it only sets *file: the supervisor reads the file later,
 * once the policy has allowed that. */
static int read_input(const char *given, struct buffer *input, const char **file, struct error *err)
{
    if (*given != '@') {
        buffer_append(input, given, strlen(given));
        return 0;
    }
    if (!strcmp(given, "@-"))
        return buffer_read_fd(input, STDIN_FILENO, "the input", TOOL_INPUT_MAX, err);
    *file = given + 1;
    return **file ? 0 : fail(err, ERROR_BAD_USAGE, "--input @ names no file: @- is standard input");
}

static void call(struct run_options *options, struct sandbox_result *result)
{
    SCOPED_BUFFER struct buffer input = {0};
    struct error err;

    if (!options->operand) {
        error_set(&err, ERROR_BAD_USAGE, "no tool is named: see 'mayfly call --help'");
        sandbox_result_fail(result, STATUS_ERROR, &err);
    } else if (read_input(given_input, &input, &options->request.input_file, &err) < 0) {
        sandbox_result_fail(result, STATUS_INVALID_INPUT, &err);
    } else {
        options->request.tool = options->operand;
        options->request.io.input_data = input.data;
        options->request.io.input_size = input.size;
        run_console_start(options, result);
    }
}

static int call_main(const struct command *command, char **argv, struct error *err)
{
    SCOPED_RUN_OPTIONS struct run_options options = RUN_OPTIONS_INIT;
    SCOPED_RESULT struct sandbox_result result = {0};

    options.json = true;
    sandbox_result_init(&result);
    result.is_call = true;
    if (run_options_parse(&options, command, FOR_CALL, argv, err) < 0)
        sandbox_result_fail(&result, STATUS_ERROR, err);
    else if (options.help)
        return 0;
    else
        call(&options, &result);
    return run_console_report(&options, &result);
}

const struct command command_call = {
    .name = "call",
    .summary = "call one of the policy's tools",
    .usage = "[options] TOOL [--input JSON|@FILE]",
    .description =
        "Runs a tool of the policy in a throwaway microVM, and prints the result as JSON.\n"
        "Files given with --in land in /task/in. The policy's \"inputs\" must grant them,\n"
        "and an @FILE too. The exit status is as for 'mayfly run'.\n",
    .examples =
        "# Give a tool a file\n"
        "mayfly call --policy policy.json --task t1 read-invoice --in invoice.pdf\n"
        "# See whether a call would be allowed, with its input on stdin\n"
        "echo {} | mayfly call --policy policy.json --task t1 queue-mail --dry-run --input @-\n",
    .options = OPTIONS({"--input JSON|@FILE", option_any, &given_input,
                        "the tool's input; @- reads standard input", "{}"}),
    .operands_max = 1,
    .main = call_main,
};
