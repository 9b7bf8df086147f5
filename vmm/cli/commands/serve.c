/* mayfly serve: executes mayfly-serve. That is a separate program because loading its libraries
 * would slow the start of every other command. */
#include <unistd.h>

#include "vmm/base/paths.h"
#include "vmm/cli/command.h"

static int serve_main(int argc, char **argv, struct error *err)
{
    char program[PATH_MAX];

    (void)argc;
    if (paths_shipped("mayfly-serve", program, err) < 0)
        return -1;
    argv[0] = program;
    execv(program, argv);
    return fail_errno(err, "cannot run %s", program);
}

const struct command command_serve = {"serve", "serve the HTTP API and E2B's", serve_main};
