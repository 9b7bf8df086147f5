#include "vmm/cli/image_build.h"

#include <stdio.h>
#include <string.h>
#include <unistd.h>

#include "vmm/base/fd.h"
#include "vmm/cli/image_report.h"
#include "vmm/cli/run_console.h"
#include "vmm/image/store.h"

static const char *base_name;

static int prepare(struct run_options *options, const struct command *command, char **argv,
                   struct error *err)
{
    if (run_options_parse(options, command, FOR_BUILD, argv, err) < 0)
        return -1;
    if (options->help)
        return 0;
    if (!options->operand || !*options->request.command)
        return fail(err, ERROR_BAD_USAGE,
                    "usage: mayfly image build NAME [--from IMAGE] [options] -- COMMAND [ARG...]");
    if (image_check_name(options->operand, err) < 0)
        return -1;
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
    .summary = "run a command in a microVM, and keep the result as an image",
    .usage = "NAME [--from IMAGE] [options] -- COMMAND [ARG...]",
    .description =
        "Runs COMMAND in a microVM and, if it succeeds, keeps the root file system as the\n"
        "image NAME. --env, --user and --workdir apply to COMMAND only. Exits as 'run' does.\n"
        "--in HOST only lends HOST to COMMAND. --in HOST:GUEST keeps it in the image.\n",
    .examples = "# Add a package to the default image\n"
                "mayfly image build tools --in jq.deb -- dpkg -i jq.deb\n",
    .options =
        OPTIONS({"--from IMAGE", option_text, &base_name,
                 "the image to start from (the one called default)", NULL},
                {"--max-size SIZE", option_size, &image_arguments.options.max_size,
                 "the most that the new image may hold (64G)", NULL},
                {"-q, --quiet", image_read_quiet, NULL, "show no progress and no summary", NULL}),
    .more_options = image_setting_options,
    .operands_max = 1,
    .takes_command = true,
    .main = build_main,
};
