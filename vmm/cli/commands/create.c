/* mayfly create: starts a sandbox that outlives this command. */
#include <stdio.h>

#include "vmm/cli/command.h"
#include "vmm/cli/run_console.h"
#include "vmm/sandbox/saved.h"
#include "vmm/sandbox/settings.h"

static struct session_request session;
static const char *from;

/* For an option of `run` that makes no sense here. The target is the remedy. */
static int refuse(void *remedy, const char *value, struct error *err)
{
    (void)value;
    return fail(err, ERROR_BAD_USAGE, "'mayfly create' runs no command: %s", (const char *)remedy);
}

static char use_exec[] = "give it to 'mayfly exec'";
static char use_cp[] = "copy files out with 'mayfly cp'";
static char use_lifetime[] = "--lifetime limits the sandbox, and 'mayfly exec --timeout' a command";

static const struct option_row own_options[] = {
    {"--name NAME", option_once, &session.name, "a name to use in place of the id", NULL},
    {"--lifetime TIME", option_duration, &session.expires_in,
     "it is destroyed after this long (1h, or less if the policy says so)", NULL},
    {"--idle TIME", option_duration, &session.idle,
     "pause it after this long unused, until its next use (never, or the policy's)", NULL},
    {"--from SNAPSHOT", option_once, &from, "start from a snapshot, instead of an image", NULL},
    {"--disk-only", option_flag, &session.from_disk,
     "with --from: boot from its files, without its memory", NULL},
    {"--out GUEST[:HOST]", refuse, use_cp, NULL, NULL},
    {"--changes [GUEST:]DIR", refuse, use_cp, NULL, NULL},
    {"--overwrite", refuse, use_cp, NULL, NULL},
    {"--timeout TIME", refuse, use_lifetime, NULL, NULL},
    {"--max-output SIZE", refuse, use_exec, NULL, NULL},
    {"-t, --tty", refuse, use_exec, NULL, NULL},
    {"-n, --no-stdin", refuse, use_exec, NULL, NULL},
    {0},
};

static int parse(struct run_options *options, const struct command *command, char **argv,
                 struct error *err)
{
    if (run_options_parse(options, command, FOR_CREATE, argv, err) < 0)
        return -1;
    if (!options->help && *options->request.command)
        return fail(err, ERROR_BAD_USAGE,
                    "unexpected argument '%s': name an image with --image, and run commands with "
                    "'mayfly exec'",
                    *options->request.command);
    options->request.command = NULL;
    session_request_begin(&session);
    options->request.session = session;
    options->no_stdin = true;
    return 0;
}

/* $MAYFLY_ENGINE is only a default, so it does not override the engine that memory needs. */
static int open_snapshot(struct sandbox_request *request, struct sandbox_entry *snapshot,
                         struct origin_vm *origin, struct error *err)
{
    const struct saved_order order = {.disk_only = session.from_disk, .cancel = -1};
    const char *engine = request->engine;

    if (store_find_snapshot(snapshot, from, err) < 0 ||
        saved_open_origin(snapshot, &order, origin, err) < 0 ||
        settings_start_from(request, origin, err) < 0)
        return -1;
    if (origin->disk_only || (engine && engine != option_from_environment("MAYFLY_ENGINE")))
        request->engine = engine;
    request->session.snapshot = snapshot;
    return 0;
}

static int create_main(const struct command *command, char **argv, struct error *err)
{
    SCOPED_ENTRY struct sandbox_entry snapshot = SANDBOX_ENTRY_NONE;
    SCOPED(origin_vm_close) struct origin_vm origin = ORIGIN_VM_NONE;
    SCOPED_RUN_OPTIONS struct run_options options = RUN_OPTIONS_INIT;
    SCOPED_RESULT struct sandbox_result result = {0};

    sandbox_result_init(&result);
    if (parse(&options, command, argv, err) < 0 ||
        (from && !options.help && open_snapshot(&options.request, &snapshot, &origin, err) < 0))
        sandbox_result_fail(&result, STATUS_ERROR, err);
    else if (options.help)
        return 0;
    else
        run_console_start(&options, &result);
    if (result.detached && !options.json)
        puts(result.id);
    return run_console_report(&options, &result);
}

const struct command command_create = {
    .name = "create",
    .summary = "start a sandbox for several commands",
    .description =
        "Starts a microVM that waits for commands, and prints its id. It lasts until 'mayfly "
        "kill'\n"
        "or the end of its lifetime, and is then thrown away. --env, --workdir and --user are the\n"
        "defaults of its commands.\n",
    .examples = "# Copy a folder in, and work in it\n"
                "mayfly create --name work --in src --workdir /task/src\n"
                "mayfly exec work -- ls\n"
                "mayfly kill work\n",
    .options = own_options,
    .takes_command = true,
    .main = create_main,
};
