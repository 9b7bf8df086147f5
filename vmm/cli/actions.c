#include "vmm/cli/actions.h"

#include <stdio.h>
#include <string.h>

#include "vmm/base/usage.h"

#define HELP_OPTION (USAGE_FIRST_OPTION + ACTION_OPTIONS_MAX)

static int print_action_help(const struct action *action, const char *command)
{
    printf("Usage: mayfly %s [options]%s%s\n\n%s", command, action->operands ? " " : "",
           action->operands ? action->operands : "", action->description);
    usage_begin_options();
    for (size_t i = 0; i < ACTION_OPTIONS_MAX && action->options[i].name; i++) {
        const struct action_option *option = &action->options[i];
        usage_print_option(0, option->name, option->value, option->help);
    }
    usage_print_title("Examples");
    usage_print_examples(action->examples);
    return 0;
}

int action_run(const struct action *action, const char *command, int argc, char **argv,
               struct error *err)
{
    struct option options[ACTION_OPTIONS_MAX + 2] = {{"help", no_argument, NULL, HELP_OPTION}};
    struct action_arguments arguments = {0};

    for (int i = 0; i < ACTION_OPTIONS_MAX; i++)
        options[i + 1] = (struct option){action->options[i].name, action->options[i].value != NULL,
                                         NULL, USAGE_FIRST_OPTION + i};
    for (int found; (found = getopt_long(argc, argv, ":h", options, NULL)) != -1;) {
        const int index = found - USAGE_FIRST_OPTION;

        if (found == 'h' || found == HELP_OPTION)
            return print_action_help(action, command);
        if (index < 0)
            return usage_fail_getopt(found, options, argv, command, err);
        if (arguments.values[index])
            return fail(err, ERROR_BAD_USAGE, "--%s is given twice", action->options[index].name);
        arguments.values[index] = optarg ? optarg : "";
    }
    if (action->needs && optind == argc)
        return fail(err, ERROR_BAD_USAGE, "'mayfly %s' needs %s", command, action->needs);
    if (argc - optind > action->operands_max)
        return fail(err, ERROR_BAD_USAGE, "'%s' is one argument too many: see 'mayfly %s --help'",
                    argv[optind + action->operands_max], command);
    arguments.operands = argv + optind;
    return action->run(&arguments, err);
}

static int print_help(const struct action *actions, const char *description, const char *command)
{
    printf("Usage: mayfly %s ACTION [options]\n\n%s\n"
           "'mayfly %s ACTION --help' lists an action's options.\n",
           command, description, command);
    usage_print_title("Actions");
    for (const struct action *action = actions; action->name; action++)
        usage_print_row(action->name, action->summary);
    usage_print_title("Examples");
    for (const struct action *action = actions; action->name; action++)
        usage_print_examples(action->examples);
    return 0;
}

int actions_run(const struct action *actions, const char *description, int argc, char **argv,
                struct error *err)
{
    char command[64];

    if (argc < 2)
        return fail(err, ERROR_BAD_USAGE, "no action given: 'mayfly %s --help' lists them",
                    argv[0]);
    if (usage_is_help(argv[1]))
        return print_help(actions, description, argv[0]);

    struct suggestion word = {argv[1], .length = strlen(argv[1])};
    for (; actions->name; actions++) {
        if (!strcmp(argv[1], actions->name)) {
            snprintf(command, sizeof(command), "%s %s", argv[0], actions->name);
            return action_run(actions, command, argc - 1, argv + 1, err);
        }
        suggestion_offer(&word, actions->name);
    }
    suggestion_offer(&word, "--help");
    return usage_fail_unknown("action", &word, argv[0], err);
}

const char *setting_from_environment(const char *name)
{
    const char *value = getenv(name);

    return value && *value ? value : NULL;
}
