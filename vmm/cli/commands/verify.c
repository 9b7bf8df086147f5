/* mayfly verify: executes mayfly-verify, passing this program's path as the mayfly to test. */
#include <string.h>
#include <unistd.h>

#include "vmm/base/memory.h"
#include "vmm/base/paths.h"
#include "vmm/cli/command.h"

static int verify_main(const struct command *command, char **argv, struct error *err)
{
    char program[PATH_MAX];
    char self[PATH_MAX];
    size_t argc = 0;

    (void)command;
    while (argv[argc])
        argc++;
    if (paths_shipped("mayfly-verify", program, err) < 0)
        return -1;
    if (!realpath("/proc/self/exe", self))
        return fail_errno(err, "cannot tell where mayfly is");
    char **arguments = memory_new(argc + 2, sizeof(*arguments));
    memcpy(arguments + 1, argv, argc * sizeof(*argv));
    arguments[0] = program;
    arguments[1] = self;
    execv(program, arguments);
    free(arguments);
    return fail_errno(err, "cannot run %s", program);
}

const struct command command_verify = {
    "verify", .summary = "test the boundary on this host, under a policy", .main = verify_main};
