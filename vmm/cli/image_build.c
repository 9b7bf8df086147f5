#include "vmm/cli/image_build.h"

#include <stdio.h>
#include <string.h>
#include <unistd.h>

#include "vmm/base/fd.h"
#include "vmm/cli/image_report.h"
#include "vmm/cli/run_console.h"
#include "vmm/image/store.h"

/* Defines an option's `apply` function, which forwards the value to image_arguments_take(). */
#define FORWARD(function, name)                                                                    \
    static int function(struct run_options *options, const char *value, struct error *err)         \
    {                                                                                              \
        return image_arguments_take(options->context, name, value, err);                           \
    }

FORWARD(set_env, "set-env")
FORWARD(set_user, "set-user")
FORWARD(set_workdir, "set-workdir")
FORWARD(set_entrypoint, "set-entrypoint")
FORWARD(set_cmd, "set-cmd")
FORWARD(set_warm_up, "set-warm-up")
FORWARD(set_warm_imports, "set-warm-imports")
FORWARD(set_max_size, "max-size")
FORWARD(set_quiet, "quiet")

static int set_base(struct run_options *options, const char *value, struct error *err)
{
    options->request.image = value;
    return *value ? 0 : fail(err, ERROR_BAD_USAGE, "the value is empty");
}

static const struct run_option own_options[] = {
    {"--from", NULL, "IMAGE", "the image to start from (the one called default)", set_base, 0},
    {"--set-env", NULL, "NAME=VALUE", "a variable for the new image; repeatable", set_env, 0},
    {"--set-user", NULL, "USER[:GROUP]", "the new image's user (the base's)", set_user, 0},
    {"--set-workdir", NULL, "GUEST", "its working directory (the base's)", set_workdir, 0},
    {"--set-entrypoint", NULL, "COMMAND", "a JSON array, or a line for /bin/sh", set_entrypoint, 0},
    {"--set-cmd", NULL, "COMMAND", "the same; '' clears either", set_cmd, 0},
    {"--set-warm-up", NULL, "COMMAND", "on kvm, runs once before its template is saved",
     set_warm_up, 0},
    {"--set-warm-imports", NULL, "MODULE,...", "on kvm, sessions find Python with these imported",
     set_warm_imports, 0},
    {"--max-size", NULL, "SIZE", "the most that the new image may hold (64G)", set_max_size, 0},
    {"--quiet", "-q", NULL, "show no progress and no summary", set_quiet, 0},
    {0},
};

static const struct run_syntax syntax = {
    .command = "image build",
    .usage = "Usage: mayfly image build NAME [--from IMAGE] [options] -- COMMAND [ARG...]\n\n"
             "Runs COMMAND in a microVM and, if it succeeds, keeps the root file system as the\n"
             "image NAME. --env, --user and --workdir apply to COMMAND only. Exits as 'run' does.\n"
             "--in HOST only lends HOST to COMMAND. --in HOST:GUEST keeps it in the image.\n",
    .examples = "# Add a package to the default image\n"
                "mayfly image build tools --in jq.deb -- dpkg -i jq.deb\n",
    .groups = OPTIONS_COMMON | OPTIONS_COMMAND | OPTIONS_OUT,
    .own = own_options,
    .takes_operand = true,
};

static int prepare(struct run_options *options, int argc, char **argv, struct error *err)
{
    if (run_options_parse(options, &syntax, argc, argv, err) < 0)
        return -1;
    if (options->help)
        return 0;
    if (!options->operand || !*options->request.command)
        return fail(err, ERROR_BAD_USAGE,
                    "usage: mayfly image build NAME [--from IMAGE] [options] -- COMMAND [ARG...]");
    if (image_check_name(options->operand, err) < 0)
        return -1;
    options->request.layer_name = options->operand;
    options->request.layer = image_store_scratch(err);
    return options->request.layer < 0 ? -1 : 0;
}

/* Stores the command's changes as a new image, and returns that image's record. */
static json_object *store_image(const struct run_options *options,
                                const struct sandbox_result *result, struct error *err)
{
    const struct image_arguments *arguments = options->context;
    SCOPED_IMAGE struct image base = IMAGE_NONE;

    if (image_open(&base, result->image, err) < 0)
        return NULL;
    if (strcmp(base.digest, result->image_digest) != 0) {
        error_set(err, ERROR_IMAGE_CHANGED, "the image '%s' was replaced while the command ran",
                  result->image);
        return NULL;
    }
    return image_derive(options->operand, &base, options->request.layer, &arguments->options, err);
}

/* With --json, prints the run's result with the new image's record added as "built". */
static int report_built(const struct run_options *options, const struct sandbox_result *result,
                        json_object *built, struct error *err)
{
    run_console_print_skipped(options, result);
    if (!options->json)
        return image_report_stored(built, options->context, err);
    SCOPED_JSON json_object *document = sandbox_result_json(result);
    json_set(document, "built", json_object_get(built));
    return image_report_json(document, err);
}

int image_build_main(int argc, char **argv, struct error *err)
{
    SCOPED(image_arguments_destroy) struct image_arguments arguments = image_arguments_new();
    SCOPED_RUN_OPTIONS struct run_options options = RUN_OPTIONS_INIT;
    SCOPED_RESULT struct sandbox_result result = {0};

    sandbox_result_init(&result);
    options.context = &arguments;
    int status = prepare(&options, argc, argv, err);
    SCOPED_FD int layer = options.request.layer;
    if (status == 0 && options.help)
        return 0;
    if (status == 0)
        run_console_start(&options, &result);
    /* A dry run is ok, but starts no command. */
    if (status == 0 && sandbox_result_is_ok(&result) && result.process.started_at) {
        SCOPED_JSON json_object *built = store_image(&options, &result, err);

        if (built)
            return report_built(&options, &result, built, err);
        status = -1;
    }
    if (status < 0)
        sandbox_result_fail(&result, STATUS_ERROR, err);
    return run_console_report(&options, &result);
}
