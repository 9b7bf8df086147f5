/* mayfly fork: starts copies of a sandbox. */
#include <stdio.h>

#include "vmm/cli/command.h"
#include "vmm/cli/resume.h"

#define COUNT_MAX 1000

static unsigned count = 1;

static int read_count(void *number, const char *value, struct error *err)
{
    return option_parse_number(value, 1, COUNT_MAX, number, err);
}

static int fork_sandbox(char **operands, struct error *err)
{
    SCOPED_ENTRY struct sandbox_entry entry = SANDBOX_ENTRY_NONE;
    SCOPED(origin_vm_close) struct origin_vm origin = ORIGIN_VM_NONE;
    char id[SANDBOX_ID_SIZE];

    if (resume_find(&entry, operands[0], err) < 0 ||
        saved_open_origin(&entry, &resume_options.order, &origin, err) < 0)
        return fail_within(err, "cannot fork %.80s", operands[0]);
    for (unsigned i = 0; i < count; i++) {
        if (resume_copy(&entry, &origin, id, err) < 0)
            return fail_within(err, "cannot start fork %u of %u", i + 1, count);
        puts(id);
        fflush(stdout);
    }
    if (origin.disk_only)
        resume_note_no_memory(&entry);
    return 0;
}

const struct command command_fork = {
    .name = "fork",
    .summary = "start copies of a sandbox",
    .usage = "[options] SANDBOX",
    .description =
        "Starts copies of a sandbox that is running or paused, and prints their ids, one a line.\n"
        "Each has the original's files, and on the kvm engine its processes too. It stops at the\n"
        "first that cannot start, and the earlier ones run on.\n",
    .examples = "# Try two things from the same point\n"
                "mayfly fork work --count 2\n",
    .options = OPTIONS({"--count N", read_count, &count, "how many copies (1)", NULL}),
    .more_options = resume_start_options,
    .operands_min = 1,
    .operands_max = 1,
    .needs = "a SANDBOX",
    .run = fork_sandbox,
};
