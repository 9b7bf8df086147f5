/* Subcommands. Each commands/NAME.c defines command_NAME, and the build lists them. */
#pragma once

#include "vmm/base/options.h"

/* Ends with NULL. */
extern const struct command *const commands[];
