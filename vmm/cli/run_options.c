#include "vmm/cli/run_options.h"

#include <string.h>

#include "vmm/policy/ports.h"

void run_options_free(struct run_options *options)
{
    for (size_t i = 0; i < options->copy_path_count; i++)
        copy_path_close(&options->copy_paths[i]);
    free(options->copy_paths);
    policy_free(&options->policy);
    free(options->labels.words);
    free(options->publish.words);
    free(options->allow.words);
    free(options->secrets.words);
    free(options->env.words);
    free(options->env_files.words);
    free(options->exclude.words);
    free(options->volumes.words);
    free(options->inputs.words);
    free(options->outputs.words);
}

static int read_timeout(void *span, const char *value, struct error *err)
{
    *(int64_t *)span = NO_DEADLINE;
    return strcasecmp(value, "none") ? option_duration(span, value, err) : 0;
}

static int read_cpus(void *cpus, const char *value, struct error *err)
{
    return option_parse_number(value, 1, VM_CPUS_MAX, cpus, err);
}

static int read_host(void *list, const char *value, struct error *err)
{
    struct requested_host host;

    return requested_host_parse(value, false, &host, err) < 0 ? -1 : option_list(list, value, err);
}

static int read_publish(void *list, const char *value, struct error *err)
{
    struct publish publish;

    if (((struct word_list *)list)->count == PUBLISH_MAX)
        return fail(err, ERROR_BAD_USAGE, "at most %d ports can be published", PUBLISH_MAX);
    return publish_parse(value, &publish, err) < 0 ? -1 : option_list(list, value, err);
}

static int read_secret(void *list, const char *value, struct error *err)
{
    struct requested_host host;

    return requested_host_parse(value, true, &host, err) < 0 ? -1 : option_list(list, value, err);
}

/* Copies the shared options that `front` takes to `row` onwards. Those that restrict the caller,
 * such as --policy, may be given only once, so that arguments appended to an orchestrator's own
 * cannot override them. */
static void add_shared_options(struct run_options *options, enum run_front front,
                               struct option_row *row)
{
    enum {
        COMMANDS = FOR_RUN | FOR_BUILD, /* those that run a command of the caller's */
        CONSOLES = COMMANDS | FOR_CALL, /* those that run one sandbox in the foreground */
        STARTERS = CONSOLES | FOR_MCP | FOR_CREATE,
        ENGINES = STARTERS | FOR_VERIFY,
    };
    struct sandbox_request *request = &options->request;
    /* clang-format off */
    const struct {
        unsigned fronts;
        struct option_row row;
    } shared[] = {
        {CONSOLES | FOR_CREATE | FOR_EXEC | FOR_CP, {"--json", option_flag, &options->json,
         "print one result document instead of streaming", NULL}},
        {FOR_RUN | FOR_MCP | FOR_VERIFY | FOR_CREATE,
         {"--image IMAGE", option_text, &request->image,
         "the root image (the one called default)", NULL}},
        {ENGINES, {"--engine NAME", option_text, &request->engine,
         "auto, kvm, qemu or libvirt ($MAYFLY_ENGINE, or auto)", NULL}},
        {ENGINES, {"--connect URI", option_once, &options->connect,
         "the libvirt to use ($MAYFLY_CONNECT, or the user's own)", NULL}},
        {CONSOLES | FOR_CREATE, {"--in HOST[:GUEST]", option_list, &options->inputs,
         "copy a file or folder in; repeatable", NULL}},
        {CONSOLES, {"--out GUEST[:HOST]", option_list, &options->outputs,
         "copy a file or folder back; repeatable", NULL}},
        {FOR_RUN, {"--changes [GUEST:]DIR", option_text, &options->changes,
         "put what changed in the copied-in folder in DIR", NULL}},
        {FOR_RUN, {"--patch [GUEST:]FILE", option_text, &options->patch,
         "write those changes to FILE, for 'git apply'", NULL}},
        {CONSOLES, {"--overwrite", option_flag, &options->overwrite,
         "fill a non-empty folder; let a failed run replace files", NULL}},
        {FOR_RUN | FOR_CREATE, {"--volume NAME:GUEST[:ro]", option_list, &options->volumes,
         "mount a volume, which outlives the sandbox; repeatable", NULL}},
        {COMMANDS | FOR_CREATE | FOR_CP, {"--exclude GLOB", option_list, &options->exclude,
         "leave matching paths out of copies; repeatable", NULL}},
        {COMMANDS | FOR_CREATE | FOR_EXEC, {"-e, --env NAME=VALUE", option_list, &options->env,
         "set a variable; repeatable. None is inherited", NULL}},
        {COMMANDS | FOR_CREATE | FOR_EXEC, {"--env-file FILE", option_list, &options->env_files,
         "set the variables in FILE, one a line; repeatable", NULL}},
        {COMMANDS | FOR_CREATE | FOR_EXEC, {"-w, --workdir GUEST", option_text, &request->workdir,
         "the working directory (the image's)", NULL}},
        {COMMANDS | FOR_CREATE | FOR_EXEC, {"-u, --user USER[:GROUP]", option_text, &request->user,
         "who runs the command (the image's user)", NULL}},
        {STARTERS, {"--allow HOST[:PORT]", read_host, &options->allow,
         "let it reach HOST (80, 443), at =ADDRESS; repeatable", NULL}},
        {STARTERS, {"--secret NAME@HOST", read_secret, &options->secrets,
         "send $NAME to HOST for it, unseen by it; repeatable", NULL}},
        {FOR_RUN | FOR_CREATE, {"-p, --publish [ADDRESS:]HOST_PORT:GUEST_PORT", read_publish,
         &options->publish, "forward a TCP port of 127.0.0.1 to it; repeatable", NULL}},
        {CONSOLES | FOR_MCP | FOR_EXEC, {"--timeout TIME", read_timeout, &request->timeout,
         "such as 500ms, 90s, 2m or none (60s; none with -t)", NULL}},
        {STARTERS, {"--cpu-time TIME", option_duration, &request->cpu_time,
         "a limit on CPU time (none)", NULL}},
        {STARTERS, {"--memory SIZE", option_size, &request->vm_size.memory,
         "such as 256M or 2G (512M)", NULL}},
        {STARTERS, {"--disk SIZE", option_size, &request->vm_size.disk,
         "room for all that the sandbox writes (1G)", NULL}},
        {STARTERS, {"--cpus N", read_cpus, &request->vm_size.cpus,
         "virtual CPUs (1)", NULL}},
        {CONSOLES | FOR_MCP | FOR_EXEC, {"--max-output SIZE", option_size, &request->io.max_output,
         "what --json keeps of each stream (16M)", NULL}},
        {COMMANDS | FOR_EXEC, {"-t, --tty", option_flag, &request->io.terminal,
         "give the command a terminal", NULL}},
        {CONSOLES | FOR_EXEC, {"-n, --no-stdin", option_flag, &options->no_stdin,
         "do not read standard input", NULL}},
        {ENGINES, {"--allow-weak-jail", option_flag, &request->allow_weak_jail,
         "run QEMU even without namespaces or Landlock", NULL}},
        {STARTERS, {"--cold", option_flag, &request->cold,
         "boot afresh instead of cloning a template", NULL}},
        {ENGINES | FOR_EXEC | FOR_CP, {"--policy FILE", option_once, &options->policy_file,
         "deny whatever FILE does not grant", "$MAYFLY_POLICY"}},
        {CONSOLES | FOR_CREATE, {"--dry-run", option_flag, &request->dry_run,
         "say what the request would get, and start no VM", NULL}},
        {STARTERS, {"--task ID", option_once, &request->task,
         "the task whose history this joins", NULL}},
        {STARTERS, {"--label KEY=VALUE", option_list, &options->labels,
         "a label for the audit log; repeatable", NULL}},
        {STARTERS, {"--audit FILE", option_once, &request->audit_file,
         "the audit log ($MAYFLY_AUDIT, or one in the state folder)", "$MAYFLY_AUDIT"}},
        {STARTERS, {"--audit-key FILE", option_once, &request->audit_key_file,
         "a key for the log's chain", "$MAYFLY_AUDIT_KEY_FILE"}},
    };
    /* clang-format on */

    for (size_t i = 0; i < ARRAY_LEN(shared); i++) {
        if (shared[i].fronts & front)
            *row++ = shared[i].row;
    }
}

int run_options_parse(struct run_options *options, const struct command *command,
                      enum run_front front, char **argv, struct error *err)
{
    struct sandbox_request *request = &options->request;
    struct option_row table[OPTIONS_MAX] = {0};
    struct command complete = *command;
    struct arguments arguments;
    size_t count = 0;

    for (const struct option_row *row = command->more_options; row && row->term; row++)
        table[count++] = *row;
    add_shared_options(options, front, table + count);
    complete.more_options = table;
    complete.exact_names = true;
    if (options_parse(&complete, argv, &arguments, err) < 0) {
        /* The error is reported as JSON even if --json comes after the bad word. */
        for (char **rest = arguments.rest; *rest && strcmp(*rest, "--") != 0; rest++)
            options->json |= !strcmp(*rest, "--json");
        return -1;
    }
    options->help = arguments.help;
    options->operands = arguments.operands;
    options->operand = arguments.operands[0];
    request->command = (const char *const *)arguments.rest;
    request->labels = options->labels.words;
    request->publish = options->publish.words;
    request->requested_egress =
        (struct requested_egress){.allow = options->allow.words, .secrets = options->secrets.words};
    request->env = options->env.words;
    request->env_files = options->env_files.words;
    request->volumes = options->volumes.words;
    request->exclude = options->exclude.words;
    /* --connect wins over $MAYFLY_ENGINE. */
    if (options->connect && engine_connect(options->connect, &request->engine, err) < 0)
        return -1;
    if (!request->engine)
        request->engine = option_from_environment("MAYFLY_ENGINE");
    return 0;
}
