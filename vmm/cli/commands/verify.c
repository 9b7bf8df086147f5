/* mayfly verify: executes mayfly-verify, passing this program's path as the mayfly to test. */
#include <string.h>
#include <unistd.h>

#include "vmm/base/paths.h"
#include "vmm/cli/command.h"

static int verify_main(int argc, char **argv, struct error *err)
{
    char program[PATH_MAX];
    char self[PATH_MAX];

    if (paths_shipped("mayfly-verify", program, err) < 0)
        return -1;
    if (!realpath("/proc/self/exe", self))
        return fail_errno(err, "cannot tell where mayfly is");
    char **arguments = calloc((size_t)argc + 2, sizeof(*arguments));
    if (!arguments)
        return fail_memory(err);
    memcpy(arguments + 1, argv, (size_t)argc * sizeof(*argv));
    arguments[0] = program;
    arguments[1] = self;
    execv(program, arguments);
    free(arguments);
    return fail_errno(err, "cannot run %s", program);
}

const struct command command_verify = {"verify", "test the boundary on this host, under a policy",
                                       verify_main};
