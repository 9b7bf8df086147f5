/* Subcommands. Each commands/NAME.c defines command_NAME, and the build lists them. */
#pragma once

#include "vmm/base/error.h"

struct command {
    const char *name;
    const char *summary;
    /* argv[0] is the subcommand's name. Returns the exit status, or -1 to have main() print
     * `err` and exit with EXIT_MAYFLY. */
    int (*main)(int argc, char **argv, struct error *err);
};

/* Ends with NULL. */
extern const struct command *const commands[];
