/* mayfly logs: prints the output that a sandbox's commands wrote while no client was attached. */
#include <stdio.h>
#include <unistd.h>

#include "vmm/base/fd.h"
#include "vmm/cli/command.h"
#include "vmm/cli/resume.h"

static bool follow;

static int print_logs(char **operands, struct error *err)
{
    SCOPED_ENTRY struct sandbox_entry entry = SANDBOX_ENTRY_NONE;
    SCOPED_ATTACHMENT struct attachment logs = ATTACHMENT_NONE;
    struct frame frame;
    int event;

    if (store_find(&entry, operands[0], err) < 0 || resume_wake(&entry, NULL, -1, err) < 0)
        return -1;
    if (entry.state == SANDBOX_PAUSED && !entry.is_frozen)
        return fail(err, ERROR_CONFLICT, "the sandbox %s is paused: resume it first", entry.id);
    json_object *request = json_new_object();
    json_set_flag(request, "follow", follow);
    if (attachment_open(&logs, &CLIENT_OF(&entry, -1), "logs", request, err) < 0)
        return -1;
    while ((event = attachment_next(&logs, &frame, NO_DEADLINE, err)) != ATTACHMENT_ENDED) {
        const int output = event == ATTACHMENT_STDOUT ? STDOUT_FILENO : STDERR_FILENO;

        if (event < 0)
            return -1;
        if (event != ATTACHMENT_IDLE && fd_write_all(output, frame.data, frame.size) < 0)
            return fail_errno(err, "cannot write the log");
    }
    return 0;
}

const struct command command_logs = {
    .name = "logs",
    .summary = "print the output of a sandbox's background commands",
    .usage = "[options] SANDBOX",
    .description =
        "Prints what the sandbox's commands wrote while no client was attached, as after\n"
        "'mayfly exec -d'. Their stdout goes to stdout, and their stderr to stderr. Only the "
        "newest\n"
        "output is kept, and a line on stderr marks what was dropped.\n",
    .examples = "# See what a background command has printed\n"
                "mayfly logs work\n",
    .options = OPTIONS(
        {"-f, --follow", option_flag, &follow, "keep printing until the sandbox ends", NULL}),
    .operands_min = 1,
    .operands_max = 1,
    .needs = "a SANDBOX",
    .run = print_logs,
};
