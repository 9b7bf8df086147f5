/* mayfly kill: destroys sandboxes. */
#include <limits.h>
#include <stdio.h>

#include "vmm/base/identity.h"
#include "vmm/cli/command.h"
#include "vmm/cli/display.h"
#include "vmm/sandbox/client.h"

static int kill_sandboxes(char **operands, struct error *err)
{
    SCOPED_JSON json_object *caller = identity_describe();
    int status = 0;

    for (; *operands; operands++) {
        SCOPED_ENTRY struct sandbox_entry entry = SANDBOX_ENTRY_NONE;

        if (store_find(&entry, *operands, err) < 0 ||
            client_kill(&entry, "killed", caller, err) < 0) {
            error_prefix(err, "cannot kill %s", *operands);
            display_error(err);
            status = EXIT_MAYFLY;
        } else {
            puts(*operands);
        }
    }
    return status;
}

const struct command command_kill = {
    .name = "kill",
    .summary = "destroy sandboxes",
    .usage = "[options] SANDBOX...",
    .description = "Destroys each sandbox, with its memory and its disk, and prints the name that "
                   "it was given.\n"
                   "If one cannot be killed, the others still are, and the exit status is 125.\n",
    .examples = "# Destroy a sandbox\n"
                "mayfly kill work\n",
    .operands_min = 1,
    .operands_max = INT_MAX,
    .needs = "a SANDBOX",
    .run = kill_sandboxes,
};
