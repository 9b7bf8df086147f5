/* mayfly pause: stops sandboxes until they are resumed. */
#include <limits.h>

#include "vmm/cli/command.h"
#include "vmm/cli/resume.h"
#include "vmm/cli/store_table.h"

static int pause_one(const char *word, struct error *err)
{
    SCOPED_ENTRY struct sandbox_entry entry = SANDBOX_ENTRY_NONE;

    if (resume_find(&entry, word, err) < 0 ||
        (entry.is_idle && resume_wake(&entry, NULL, -1, err) < 0))
        return -1;
    return saved_pause(&entry, &resume_options.order, err);
}

static int pause_sandboxes(char **operands, struct error *err)
{
    return store_table_act(operands, "pause", pause_one, err);
}

const struct command command_pause = {
    .name = "pause",
    .summary = "stop sandboxes until they are resumed",
    .usage = "[options] SANDBOX...",
    .description =
        "Saves each sandbox in the state folder, where it outlasts an upgrade and a reboot. On "
        "the\n"
        "kvm engine its memory is saved too, and no process is left. On the others its VM is\n"
        "frozen in place, and a reboot leaves only its files.\n",
    .examples = "# Put some work aside\n"
                "mayfly pause work\n",
    .options = OPTIONS({"--disk-only", option_flag, &resume_options.order.disk_only,
                        "keep only its files, and end its processes", NULL}),
    .more_options = resume_policy_option,
    .operands_min = 1,
    .operands_max = INT_MAX,
    .needs = "a SANDBOX",
    .run = pause_sandboxes,
};
