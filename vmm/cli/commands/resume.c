/* mayfly resume: starts paused sandboxes again. */
#include "vmm/cli/resume.h"

#include <limits.h>

#include "vmm/cli/command.h"
#include "vmm/cli/store_table.h"

static int resume_one(const char *word, struct error *err)
{
    SCOPED_ENTRY struct sandbox_entry entry = SANDBOX_ENTRY_NONE;

    if (resume_find(&entry, word, err) < 0)
        return -1;
    struct saved_order order = resume_options.order;
    order.lifetime = order.lifetime ? order.lifetime : saved_lifetime(&entry);
    return saved_resume(&entry, &order, err);
}

static int resume_sandboxes(char **operands, struct error *err)
{
    return store_table_act(operands, "resume", resume_one, err);
}

const struct command command_resume = {
    .name = "resume",
    .summary = "start paused sandboxes again",
    .usage = "[options] SANDBOX...",
    .description =
        "Resumes each sandbox, with the same id, under its policy as that is now. One whose "
        "memory\n"
        "is damaged, or was saved on another kind of processor, is refused and left as it is:\n"
        "--disk-only boots it from its files.\n",
    .examples = "# Carry on with some work\n"
                "mayfly resume work\n",
    .options = resume_start_options,
    .operands_min = 1,
    .operands_max = INT_MAX,
    .needs = "a SANDBOX",
    .run = resume_sandboxes,
};
