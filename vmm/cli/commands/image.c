/* mayfly image: the store of root images. */
#include <limits.h>
#include <stdio.h>
#include <string.h>

#include "vmm/base/usage.h"
#include "vmm/cli/command.h"
#include "vmm/cli/image_build.h"
#include "vmm/cli/image_report.h"

#define STORE_OPTIONS (IMAGE_OPTION_JSON | IMAGE_OPTION_MAX_SIZE)

static int import_image(const struct image_arguments *arguments, char **operands, struct error *err)
{
    SCOPED_JSON json_object *record =
        image_import(operands[0], operands[1], &arguments->options, err);

    return record ? image_report_stored(record, arguments, err) : -1;
}

static int pull_image(const struct image_arguments *arguments, char **operands, struct error *err)
{
    SCOPED_JSON json_object *record = image_pull(operands[0], &arguments->options, err);

    return record ? image_report_stored(record, arguments, err) : -1;
}

static int list_images(const struct image_arguments *arguments, char **operands, struct error *err)
{
    (void)operands;
    return image_report_all(arguments, err);
}

static int remove_images(const struct image_arguments *arguments, char **operands,
                         struct error *err)
{
    int status = 0;

    for (; *operands; operands++) {
        if (image_remove(*operands, err) < 0) {
            arguments->options.notice(err->message);
            status = EXIT_MAYFLY;
        }
    }
    return status;
}

static const struct action {
    const char *name;
    const char *alias;
    const char *operands;
    int operands_min;
    int operands_max;
    int options;
    int (*run)(const struct image_arguments *arguments, char **operands, struct error *err);
    const char *summary;
    const char *description;
    const char *examples;
} actions[] = {
    {"import", "import", " NAME PATH", 2, 2,
     STORE_OPTIONS | IMAGE_OPTION_SELECT | IMAGE_OPTION_SETTING, import_image,
     "store an image from a file or a folder",
     "Stores PATH as the image NAME. PATH is an OCI layout (folder or tar), a 'docker save'\n"
     "tar, or a root file system as a folder, a tar or SquashFS. A tar may be compressed;\n"
     "'-' is standard input.\n",
     "# Take an image from Docker\n"
     "docker save app:1 | mayfly image import app -\n"},
    {"pull", "pull", " [REGISTRY/]NAME[:TAG][@DIGEST]", 1, 1,
     STORE_OPTIONS | IMAGE_OPTION_PLAIN_HTTP, pull_image, "store an image from a registry",
     "Stores an image from a registry. Credentials come from Docker's config file, as\n"
     "'docker login' leaves them.\n",
     "# Fetch an image, or bring it up to date\n"
     "mayfly image pull python:3.12-slim\n"},
    {"list", "ls", "", 0, 0, IMAGE_OPTION_JSON, list_images, "list the images",
     "Lists the images, with their digests and sizes.\n",
     "# See which images there are\n"
     "mayfly image list\n"},
    {"remove", "rm", " IMAGE...", 1, INT_MAX, 0, remove_images, "remove images",
     "Removes images. A file and its templates are freed once no name uses them. Running\n"
     "tasks carry on.\n",
     "# Free an image's space\n"
     "mayfly image remove app\n"},
};

static int print_help(void)
{
    printf("Usage: mayfly image ACTION [options]\n\n"
           "An image is a guest's root file system. The one called default ships with mayfly.\n\n"
           "'mayfly image ACTION --help' lists an action's options.\n");
    usage_print_title("Actions");
    for (size_t i = 0; i < ARRAY_LEN(actions); i++)
        usage_print_row(actions[i].name, actions[i].summary);
    usage_print_row("build", "run a command in a microVM, and keep the result as an image");
    usage_print_title("Examples");
    for (size_t i = 0; i < ARRAY_LEN(actions); i++)
        usage_print_examples(actions[i].examples);
    return 0;
}

static int run_action(const struct action *action, int argc, char **argv, struct error *err)
{
    SCOPED(image_arguments_destroy) struct image_arguments arguments = image_arguments_new();
    char command[32];

    snprintf(command, sizeof(command), "image %s", action->name);
    int first = image_arguments_parse(&arguments, action->options, command, argc, argv, err);
    if (first < 0)
        return -1;
    if (arguments.help) {
        printf("Usage: mayfly %s [options]%s\n\n%s", command, action->operands,
               action->description);
        image_options_print(action->options);
        usage_print_title("Examples");
        usage_print_examples(action->examples);
        return 0;
    }
    if (argc - first < action->operands_min || argc - first > action->operands_max)
        return fail(err, ERROR_BAD_USAGE, "usage: mayfly %s [options]%s", command,
                    action->operands);
    return action->run(&arguments, argv + first, err);
}

static int image_main(int argc, char **argv, struct error *err)
{
    if (argc < 2)
        return fail(err, ERROR_BAD_USAGE, "no command given: 'mayfly image --help' lists them");
    if (usage_is_help(argv[1]))
        return print_help();
    if (!strcmp(argv[1], "build"))
        return image_build_main(argc - 1, argv + 1, err);

    struct suggestion word = {argv[1], .length = strlen(argv[1])};
    for (size_t i = 0; i < ARRAY_LEN(actions); i++) {
        if (!strcmp(argv[1], actions[i].name) || !strcmp(argv[1], actions[i].alias))
            return run_action(&actions[i], argc - 1, argv + 1, err);
        suggestion_offer(&word, actions[i].name);
    }
    suggestion_offer(&word, "build");
    suggestion_offer(&word, "--help");
    return usage_fail_unknown("command", &word, "image", err);
}

const struct command command_image = {"image", "import, pull, build, list and remove images",
                                      image_main};
