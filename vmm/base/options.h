/*
 * The command-line parser of every mayfly program. A command's table drives both the parsing and
 * its --help.
 *
 * tools/packaging/helptext.py reads that help to make the man pages and the completions: a line of
 * "Usage:", then paragraphs, then sections. A section is a title with a colon, and rows.
 */
#pragma once

#include <stdbool.h>

#include "vmm/base/error.h"

/* Stores an option's value, which is NULL for a flag. The parser prefixes the option's name to the
 * error. */
typedef int option_reader(void *target, const char *value, struct error *err);

option_reader option_flag;     /* bool */
option_reader option_text;     /* const char *: not empty; the last one given wins */
option_reader option_once;     /* const char *: not empty, and refused if it is repeated */
option_reader option_any;      /* the same, but it may be empty */
option_reader option_list;     /* struct word_list: collects every value */
option_reader option_size;     /* uint64_t: bytes, above 0 */
option_reader option_duration; /* int64_t: nanoseconds, above 0 */

/* For readers of whole numbers. */
MUST_CHECK int option_parse_number(const char *value, unsigned least, unsigned most,
                                   unsigned *number, struct error *err);

struct option_row {
    const char *term; /* as --help shows it: "--json", or "-e, --env NAME=VALUE" */
    option_reader *read;
    void *target;
    const char *help;     /* NULL hides the option */
    const char *fallback; /* read if the option is not given: a value, or "$VARIABLE" */
};
/* A table of options. A table ends with a row of zeros. */
#define OPTIONS(...) ((const struct option_row[]){__VA_ARGS__, {0}})
#define OPTIONS_MAX 64 /* of one command */

struct command {
    const char *name;        /* its words after "mayfly", such as "key create" */
    const char *alias;       /* another spelling of the last word */
    const char *summary;     /* for the list that it appears in */
    const char *usage;       /* what follows its name; by default "[options]" */
    const char *description; /* paragraphs */
    const char *examples;    /* for a shell. A comment says what the lines below it do. */

    const struct option_row *options;
    const struct option_row *more_options; /* a table that it shares with other commands */
    bool exact_names; /* otherwise, an unambiguous prefix stands for an option's name */
    int operands_min;
    int operands_max;
    const char *needs;  /* names the missing operand in the error; by default the usage is shown */
    bool takes_command; /* after "--", or from the first word that is not an option or operand */

    /* A command has one of the next three. The functions return the exit status, or -1. */
    int (*run)(char **operands, struct error *err); /* called after the arguments are parsed */
    int (*main)(const struct command *command, char **argv, struct error *err); /* parses them */
    const struct command *const *actions;                                       /* ends with NULL */
    const char *action_noun; /* what errors call those; by default "action" */
};
#define ACTIONS(...) ((const struct command *const[]){__VA_ARGS__, NULL})

struct arguments {
    char **operands; /* ends with NULL */
    char **rest;     /* the command to run; after a failure, the words that were not read */
    bool help;       /* the help was asked for, and has been printed */
};

/* Parses argv[1] onwards. Options may come before or after operands. Overwrites the pointers in
 * argv, which ends with NULL. */
MUST_CHECK int options_parse(const struct command *command, char **argv,
                             struct arguments *arguments, struct error *err);
/* Runs a command, or the action that argv[1] names. Returns the exit status, or -1. */
MUST_CHECK int command_dispatch(const struct command *command, char **argv, struct error *err);

bool option_is_help(const char *word);
void help_print_row(const char *term, const char *text);
/* The value of an environment variable; NULL if it is unset or empty. */
const char *option_from_environment(const char *name);

/* Borrowed strings, ending with NULL. Free `words`. */
struct word_list {
    const char **words;
    size_t count;
};
