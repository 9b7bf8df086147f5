/* mayfly serve: executes mayfly-serve. That is a separate program because loading its libraries
 * would slow the start of every other command. */
#include <unistd.h>

#include "vmm/base/paths.h"
#include "vmm/cli/command.h"

static int serve_main(const struct command *command, char **argv, struct error *err)
{
    char program[PATH_MAX];

    (void)command;
    if (paths_shipped("mayfly-serve", program, err) < 0)
        return -1;
    argv[0] = program;
    execv(program, argv);
    return fail_errno(err, "cannot run %s", program);
}

const struct command command_serve = {"serve", .summary = "serve the HTTP API and E2B's",
                                      .main = serve_main};
