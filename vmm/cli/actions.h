/* Commands of the form `mayfly NAME [ACTION] [options] [OPERAND...]`. */
#pragma once

#include <stdbool.h>

#include "vmm/base/error.h"

#define ACTION_OPTIONS_MAX 12

struct action_option {
    const char *name;
    const char *value; /* what --help calls its value; NULL for a flag */
    const char *help;
};

struct action_arguments {
    /* In the order of the action's options: NULL if not given, "" for a flag. */
    const char *values[ACTION_OPTIONS_MAX];
    char **operands; /* followed by NULL */
};

struct action {
    const char *name;
    const char *summary;     /* for the list of actions */
    const char *operands;    /* as the usage shows them; NULL if it takes none */
    const char *description; /* paragraphs */
    const char *examples;
    struct action_option options[ACTION_OPTIONS_MAX];
    const char *needs; /* names the required operand, for errors; NULL if none is required */
    int operands_max;
    int (*run)(const struct action_arguments *arguments, struct error *err);
};

/* Runs the action that argv[1] names, or prints the help. `actions` ends with a NULL name. */
MUST_CHECK int actions_run(const struct action *actions, const char *description, int argc,
                           char **argv, struct error *err);

/* Runs one action, or a command that has none. `command` is its words after "mayfly". */
MUST_CHECK int action_run(const struct action *action, const char *command, int argc, char **argv,
                          struct error *err);

/* The value of an environment variable; NULL if it is unset or empty. */
const char *setting_from_environment(const char *name);
