/* mayfly kill: destroys sandboxes. */
#include <limits.h>

#include "vmm/base/identity.h"
#include "vmm/cli/command.h"
#include "vmm/cli/store_table.h"
#include "vmm/sandbox/client.h"

static int kill_one(const char *word, struct error *err)
{
    SCOPED_ENTRY struct sandbox_entry entry = SANDBOX_ENTRY_NONE;
    SCOPED_JSON json_object *caller = identity_describe();

    return store_find(&entry, word, err) < 0 ? -1 : client_kill(&entry, "killed", caller, err);
}

static int kill_sandboxes(char **operands, struct error *err)
{
    return store_table_act(operands, "kill", kill_one, err);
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
