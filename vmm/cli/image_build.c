#include "vmm/cli/image_build.h"

#include <stdio.h>
#include <string.h>
#include <unistd.h>

#include "vmm/base/fd.h"
#include "vmm/cli/image_build_file.h"
#include "vmm/cli/image_report.h"
#include "vmm/cli/run_console.h"
#include "vmm/image/store.h"

#define USAGE "NAME [options] [CONTEXT | -- COMMAND [ARG...]]"

static const char *base_name;
static struct build_file_options file_options;

/* Each form has options that the other cannot use. */
static int check_options(const struct run_options *options, bool has_command, struct error *err)
{
    const struct sandbox_request *request = &options->request;
    const struct {
        const char *name;
        bool is_given;
        bool needs_command;
    } list[] = {
        {"--from", base_name, true},
        {"--in", options->inputs.count, true},
        {"--out", options->outputs.count, true},
        {"--overwrite", options->overwrite, true},
        {"--exclude", options->exclude.count, true},
        {"--env", options->env.count, true},
        {"--env-file", options->env_files.count, true},
        {"--workdir", request->workdir, true},
        {"--user", request->user, true},
        {"--dry-run", request->dry_run, true},
        {"-t", request->io.terminal, true},
        {"a context", options->operands[1], false},
        {"--file", file_options.file, false},
        {"--recipe", file_options.recipe, false},
        {"--build-arg", file_options.arguments.count, false},
        {"--target", file_options.target, false},
        {"--progress", file_options.progress, false},
    };

    for (size_t i = 0; i < ARRAY_LEN(list); i++) {
        if (list[i].is_given && list[i].needs_command != has_command)
            return fail(err, ERROR_BAD_USAGE, "%s is only for a build from %s. Usage: " USAGE,
                        list[i].name, has_command ? "a Dockerfile" : "'-- COMMAND'");
    }
    if (file_options.file && !options->operands[1])
        return fail(err, ERROR_BAD_USAGE, "--file needs a context too, such as '.'");
    if (file_options.recipe && options->operands[1])
        return fail(err, ERROR_BAD_USAGE, "a recipe takes no context");
    return 0;
}

static int prepare(struct run_options *options, const struct command *command, char **argv,
                   struct error *err)
{
    if (run_options_parse(options, command, FOR_BUILD, argv, err) < 0)
        return -1;
    if (options->help)
        return 0;
    if (!options->operand)
        return fail(err, ERROR_BAD_USAGE, "usage: mayfly image build " USAGE);
    if (check_options(options, *options->request.command, err) < 0 ||
        image_check_name(options->operand, err) < 0)
        return -1;
    if (!*options->request.command)
        return 0;
    options->request.image = base_name;
    options->request.layer_name = options->operand;
    options->request.layer = image_store_scratch(err);
    return options->request.layer < 0 ? -1 : 0;
}

/* Stores the command's changes as a new image, and returns that image's record. */
static json_object *store_image(const struct run_options *options,
                                const struct sandbox_result *result, struct error *err)
{
    SCOPED_IMAGE struct image base = IMAGE_NONE;

    if (image_open(&base, result->image, err) < 0)
        return NULL;
    if (strcmp(base.digest, result->image_digest) != 0) {
        error_set(err, ERROR_IMAGE_CHANGED, "the image '%s' was replaced while the command ran",
                  result->image);
        return NULL;
    }
    return image_derive(options->operand, &base, options->request.layer, &image_arguments.options,
                        err);
}

/* With --json, prints the run's result with the new image's record added as "built". */
static void report_built(const struct run_options *options, const struct sandbox_result *result,
                         json_object *built)
{
    run_console_print_skipped(options, result);
    if (!options->json) {
        image_report_stored(built);
        return;
    }
    SCOPED_JSON json_object *document = sandbox_result_json(result);
    json_set(document, "built", json_object_get(built));
    image_report_json(document);
}

static int build_main(const struct command *command, char **argv, struct error *err)
{
    SCOPED_RUN_OPTIONS struct run_options options = RUN_OPTIONS_INIT;
    SCOPED_RESULT struct sandbox_result result = {0};

    sandbox_result_init(&result);
    int status = prepare(&options, command, argv, err);
    SCOPED_FD int layer = options.request.layer;
    if (status == 0 && options.help)
        return 0;
    if (status == 0 && !*options.request.command)
        return image_build_file(&options, &file_options);
    if (status == 0)
        run_console_start(&options, &result);
    /* A dry run is ok, but starts no command. */
    if (status == 0 && sandbox_result_is_ok(&result) && result.process.started_at) {
        SCOPED_JSON json_object *built = store_image(&options, &result, err);

        if (built) {
            report_built(&options, &result, built);
            return 0;
        }
        status = -1;
    }
    if (status < 0)
        sandbox_result_fail(&result, STATUS_ERROR, err);
    return run_console_report(&options, &result);
}

const struct command image_build_action = {
    .name = "image build",
    .summary = "build an image from a Dockerfile, a recipe or a command",
    .usage = USAGE,
    .description =
        "Builds the image NAME from the Dockerfile in the folder CONTEXT. Each RUN is in a\n"
        "microVM, and reaches only the hosts that --allow names. It gets an hour, up to 4G of\n"
        "memory, 32G of disk and up to 8 CPUs, in place of the defaults below. Steps are cached.\n"
        "\n"
        "With only NAME, builds the recipe of that name: coding, browser, data or documents.\n"
        "\n"
        "With COMMAND, runs it in a microVM and, if it succeeds, keeps the root file system.\n"
        "--env, --user and --workdir apply to COMMAND only. --in HOST only lends HOST to\n"
        "COMMAND. --in HOST:GUEST keeps it in the image.\n"
        "\n"
        "If a command fails, exits as 'run' does.\n",
    .examples = "# Build the Dockerfile in this folder, with access to PyPI\n"
                "mayfly image build app --allow pypi.org --allow files.pythonhosted.org .\n"
                "# Add a package to the default image\n"
                "mayfly image build tools --in jq.deb -- dpkg -i jq.deb\n",
    .options =
        OPTIONS({"-f, --file FILE", option_text, &file_options.file,
                 "the Dockerfile, or - for stdin (the one in CONTEXT)", NULL},
                {"--build-arg NAME=VALUE", option_list, &file_options.arguments,
                 "a value for one of its ARGs; repeatable", NULL},
                {"--target STAGE", option_text, &file_options.target,
                 "the stage to build (the last)", NULL},
                {"--no-cache", option_flag, &file_options.no_cache, "run every step again", NULL},
                {"--progress STYLE", option_text, &file_options.progress,
                 "auto, plain or tty (auto)", NULL},
                {"--recipe RECIPE", option_text, &file_options.recipe,
                 "a recipe's name, or the path of its folder (NAME)", NULL},
                {"--from IMAGE", option_text, &base_name,
                 "the image that COMMAND starts from (default)", NULL},
                {"--max-size SIZE", option_size, &image_arguments.options.max_size,
                 "the most that a new layer may hold (64G)", NULL},
                {"-q, --quiet", image_read_quiet, NULL, "show no progress and no summary", NULL}),
    .more_options = image_setting_options,
    .operands_max = 2,
    .takes_command = true,
    .main = build_main,
};
