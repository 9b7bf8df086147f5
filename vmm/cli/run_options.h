/* The options that describe a sandbox, shared by the commands that start one. */
#pragma once

#include "vmm/base/options.h"
#include "vmm/sandbox/request.h"

/* The commands that take shared options. */
enum run_front {
    FOR_RUN = 1 << 0,
    FOR_CALL = 1 << 1,
    FOR_BUILD = 1 << 2,
    FOR_MCP = 1 << 3,
    FOR_VERIFY = 1 << 4,
    FOR_CREATE = 1 << 5,
    FOR_EXEC = 1 << 6,
    FOR_CP = 1 << 7,
};

struct run_options {
    struct sandbox_request request;
    char **operands;
    const char *operand; /* the first of those */
    const char *connect;
    bool help;
    bool json;
    bool no_stdin;

    const char *policy_file;
    struct policy *policy;
    struct word_list env, env_files, exclude, inputs, outputs, labels, allow, secrets;
    struct word_list publish;
    struct word_list volumes;
    const char *changes;
    const char *patch;
    bool overwrite;
    struct copy_path *copy_paths;
    size_t copy_path_count;
    struct error unopened;
};
#define RUN_OPTIONS_INIT ((struct run_options){.request = SANDBOX_REQUEST_INIT})

void run_options_free(struct run_options *options);
#define SCOPED_RUN_OPTIONS SCOPED(run_options_free)

/* Parses the command's own options, and the shared ones that `front` takes. `json` is set correctly
 * even on failure. With --help it prints the help, sets `help` and succeeds. */
MUST_CHECK int run_options_parse(struct run_options *options, const struct command *command,
                                 enum run_front front, char **argv, struct error *err);

/* Loads the policy, opens the host paths of --in, --out, --patch and --changes, and puts them in
 * the request. If a path cannot be opened, the error is deferred in `unopened`, so that the policy
 * decides first. */
MUST_CHECK int run_options_open(struct run_options *options, struct error *err);
