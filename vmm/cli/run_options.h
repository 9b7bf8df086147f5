/* The options that describe a sandbox, shared by the commands that start one. */
#pragma once

#include "vmm/base/buffer.h"
#include "vmm/sandbox/request.h"

/* Which of the shared options a command takes. */
enum run_option_group {
    OPTIONS_COMMON = 1 << 0,  /* --json, --engine, limits, --in, policy and audit, --help */
    OPTIONS_IMAGE = 1 << 1,   /* --image */
    OPTIONS_COMMAND = 1 << 2, /* --env, --workdir, --user, --exclude, -t, and the command */
    OPTIONS_OUT = 1 << 3,     /* --out, --overwrite */
    OPTIONS_CHANGES = 1 << 4, /* --changes */
    OPTIONS_ALL = (1 << 5) - 1,
};

struct run_options;

struct run_option {
    const char *name;  /* "--memory" */
    const char *alias; /* "-m", or NULL */
    const char *value; /* what --help calls its value; NULL for a flag */
    const char *help;
    /* `value` is from argv, and NULL for a flag. The error gets the option's name in front. */
    int (*apply)(struct run_options *options, const char *value, struct error *err);
    unsigned group; /* ignored for a command's own options */
};

struct run_syntax {
    const char *command; /* its words after "mayfly" */
    const char *usage;   /* what --help prints before the options */
    const char *examples;
    unsigned groups;
    const struct run_option *own; /* ends with a NULL name; may be NULL */
    bool takes_operand;           /* one word, such as a name, among the options */
    const char *const *without;   /* shared options to leave out; ends with NULL */
};

/* Strings from argv, ending with NULL. */
struct word_list {
    const char **words;
    size_t count;
};
MUST_CHECK int word_list_add(struct word_list *list, const char *word, struct error *err);

struct run_options {
    struct sandbox_request request;
    void *context; /* for a command's own options */
    const char *operand;
    const char *connect;
    bool help;
    bool json;
    bool no_stdin;

    const char *policy_file;
    struct policy *policy;
    struct word_list env, exclude, inputs, outputs, labels, allow, secrets;
    const char *changes;
    bool overwrite;
    struct copy_path *copy_paths;
    size_t copy_path_count;
    struct error unopened;
};
#define RUN_OPTIONS_INIT ((struct run_options){.request = SANDBOX_REQUEST_INIT})

void run_options_free(struct run_options *options);
#define SCOPED_RUN_OPTIONS SCOPED(run_options_free)

/*
 * Parses argv[1] onwards. The command starts after "--", or at the first word that is neither an
 * option nor the operand. `json` is set correctly even on failure. With --help it prints the help,
 * sets `help` and succeeds.
 */
MUST_CHECK int run_options_parse(struct run_options *options, const struct run_syntax *syntax,
                                 int argc, char **argv, struct error *err);

/* Loads the policy, opens the host paths of --in, --out and --changes, and puts them in the
 * request. If a path cannot be opened, the error is deferred in `unopened`, so that the policy
 * decides first. */
MUST_CHECK int run_options_open(struct run_options *options, struct error *err);
