/* mayfly image: the store of root images. */
#include <limits.h>
#include <stdio.h>

#include "vmm/cli/command.h"
#include "vmm/cli/image_build.h"
#include "vmm/cli/image_report.h"
#include "vmm/image/build/cache_mounts.h"
#include "vmm/image/export.h"
#include "vmm/image/meter.h"
#include "vmm/image/private.h"
#include "vmm/image/store.h"

/* clang-format off */
#define JSON_OPTION {"--json", option_flag, &image_arguments.json, "print JSON", NULL}
#define QUIET_OPTION                                                                               \
    {"-q, --quiet", image_read_quiet, NULL, "print less: no progress, and only the names in a list", NULL}
#define MAX_SIZE_OPTION                                                                            \
    {"--max-size SIZE", option_size, &image_arguments.options.max_size,                            \
     "unpacked (1G plus 100 times the packed size, up to 64G)", NULL}
#define KEY_OPTION                                                                                 \
    {"--key NAME", option_text, &image_arguments.options.owner,                                    \
     "take the image from those that are private to this key", NULL}
/* clang-format on */

static int import_image(char **operands, struct error *err)
{
    SCOPED_JSON json_object *record =
        image_import(operands[0], operands[1], &image_arguments.options, err);

    if (!record)
        return -1;
    image_report_stored(record);
    return 0;
}

static int pull_image(char **operands, struct error *err)
{
    SCOPED_JSON json_object *record = image_pull(operands[0], &image_arguments.options, err);

    if (!record)
        return -1;
    image_report_stored(record);
    return 0;
}

static int list_images(char **operands, struct error *err)
{
    (void)operands;
    return image_report_all(err);
}

static int remove_images(char **operands, struct error *err)
{
    const char *owner = image_arguments.options.owner;
    int status = 0;

    for (; *operands; operands++) {
        if ((owner ? image_private_remove(owner, *operands, err) : image_remove(*operands, err)) <
            0) {
            image_arguments.options.notice(err->message);
            status = EXIT_MAYFLY;
        }
    }
    return status;
}

static int export_image(char **operands, struct error *err)
{
    return image_export(operands[0], operands[1], &image_arguments.options, err);
}

static int prune_images(char **operands, struct error *err)
{
    struct image_pruned pruned;

    (void)operands;
    if (image_store_prune(&pruned, err) < 0 || build_cache_mounts_prune(&pruned.bytes, err) < 0)
        return -1;
    if (image_arguments.json) {
        SCOPED_JSON json_object *report = json_new_object();

        json_set_int(report, "freed", (int64_t)pruned.bytes);
        json_set_int(report, "steps", (int64_t)pruned.steps);
        image_report_json(report);
    } else if (!image_arguments.quiet) {
        printf("Freed %s, and forgot %zu cached build step%s\n",
               meter_format_size(pruned.bytes).text, pruned.steps, pruned.steps == 1 ? "" : "s");
    }
    return 0;
}

static const struct command import_action = {
    .name = "image import",
    .summary = "store an image from a file or a folder",
    .usage = "[options] NAME PATH",
    .description =
        "Stores PATH as the image NAME. PATH is an OCI layout (folder or tar), a 'docker save'\n"
        "tar, or a root file system as a folder, a tar or SquashFS. A tar may be compressed;\n"
        "'-' is standard input.\n",
    .examples = "# Take an image from Docker\n"
                "docker save app:1 | mayfly image import app -\n",
    .options = OPTIONS({"--select NAME", option_text, &image_arguments.options.select,
                        "which image, by tag or digest, if PATH holds several", NULL},
                       MAX_SIZE_OPTION, JSON_OPTION, QUIET_OPTION),
    .more_options = image_setting_options,
    .operands_min = 2,
    .operands_max = 2,
    .run = import_image,
};

static const struct command pull_action = {
    .name = "image pull",
    .summary = "store an image from a registry",
    .usage = "[options] [REGISTRY/]NAME[:TAG][@DIGEST]",
    .description =
        "Stores an image from a registry. Credentials come from Docker's config file, as\n"
        "'docker login' leaves them.\n",
    .examples = "# Fetch an image, or bring it up to date\n"
                "mayfly image pull python:3.12-slim\n",
    .options = OPTIONS({"--plain-http", option_flag, &image_arguments.options.fetch.plain_http,
                        "allow HTTP without TLS, which otherwise only loopback may use", NULL},
                       MAX_SIZE_OPTION, JSON_OPTION, QUIET_OPTION),
    .operands_min = 1,
    .operands_max = 1,
    .run = pull_image,
};

static const struct command list_action = {
    .name = "image list",
    .alias = "ls",
    .summary = "list the images",
    .description = "Lists the images, with their digests and sizes.\n",
    .examples = "# See which images there are\n"
                "mayfly image list\n",
    .options = OPTIONS(JSON_OPTION, QUIET_OPTION),
    .run = list_images,
};

static const struct command remove_action = {
    .name = "image remove",
    .alias = "rm",
    .summary = "remove images",
    .usage = "[options] IMAGE...",
    .description =
        "Removes images. A layer is freed once no image or cached build step uses it. Running\n"
        "sandboxes carry on.\n",
    .examples = "# Free an image's space\n"
                "mayfly image remove app\n",
    .options = OPTIONS(KEY_OPTION, QUIET_OPTION),
    .operands_min = 1,
    .operands_max = INT_MAX,
    .run = remove_images,
};

static const struct command export_action = {
    .name = "image export",
    .summary = "write an image as an OCI archive",
    .usage = "[options] NAME FILE",
    .description =
        "Writes the image, with its layers and settings, as an OCI archive for podman, skopeo\n"
        "or 'mayfly image import'. '-' is standard output.\n",
    .examples = "# Write a file for podman load or skopeo copy\n"
                "mayfly image export app app.tar\n",
    .options = OPTIONS(KEY_OPTION, QUIET_OPTION),
    .operands_min = 2,
    .operands_max = 2,
    .run = export_image,
};

static const struct command prune_action = {
    .name = "image prune",
    .summary = "free the build cache and unused layers",
    .description =
        "Empties the build cache and cache mounts, and frees the layers that no image uses.\n"
        "Images, sandboxes, snapshots, and builds and pulls that are under way, carry on.\n",
    .examples = "# Free what earlier builds left\n"
                "mayfly image prune\n",
    .options = OPTIONS(JSON_OPTION, QUIET_OPTION),
    .run = prune_images,
};

const struct command command_image = {
    .name = "image",
    .summary = "import, pull, build, export, list and remove images",
    .description =
        "An image is a guest's root file system. The one called default ships with mayfly.\n",
    .actions = ACTIONS(&import_action, &pull_action, &list_action, &remove_action,
                       &image_build_action, &export_action, &prune_action),
    .action_noun = "command",
};
