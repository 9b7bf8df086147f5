#include "vmm/base/options.h"

#include <stdio.h>
#include <string.h>

#include "vmm/base/memory.h"
#include "vmm/base/suggest.h"
#include "vmm/base/units.h"

int option_flag(void *target, const char *value, struct error *err)
{
    (void)value;
    (void)err;
    *(bool *)target = true;
    return 0;
}

int option_text(void *target, const char *value, struct error *err)
{
    *(const char **)target = value;
    return *value ? 0 : fail(err, ERROR_BAD_USAGE, "the value is empty");
}

int option_any(void *target, const char *value, struct error *err)
{
    if (*(const char **)target)
        return fail(err, ERROR_BAD_USAGE, "it is given twice");
    *(const char **)target = value;
    return 0;
}

int option_once(void *target, const char *value, struct error *err)
{
    return option_any(target, value, err) < 0 ? -1 : option_text(target, value, err);
}

int option_list(void *target, const char *value, struct error *err)
{
    struct word_list *list = target;

    (void)err;
    /* The array, with its final NULL, is full whenever the count is 0 or a power of two. */
    if (powerof2(list->count))
        list->words = memory_resize(list->words, 2 * list->count + 2, sizeof(*list->words));
    list->words[list->count++] = value;
    list->words[list->count] = NULL;
    return 0;
}

int option_size(void *target, const char *value, struct error *err)
{
    if (units_parse_size(value, target, err) < 0)
        return -1;
    return *(uint64_t *)target ? 0 : fail(err, ERROR_BAD_USAGE, "the size must be more than 0");
}

int option_duration(void *target, const char *value, struct error *err)
{
    if (units_parse_duration(value, target, err) < 0)
        return -1;
    return *(int64_t *)target ? 0 : fail(err, ERROR_BAD_USAGE, "the time must be more than 0");
}

int option_parse_number(const char *value, unsigned least, unsigned most, unsigned *number,
                        struct error *err)
{
    const unsigned long found = strtoul(value, NULL, 10);

    if (!*value || value[strspn(value, "0123456789")] || found < least || found > most)
        return fail(err, ERROR_BAD_USAGE, "'%s' is not a whole number from %u to %u", value, least,
                    most);
    *number = (unsigned)found;
    return 0;
}

bool option_is_help(const char *word)
{
    return !strcmp(word, "--help") || !strcmp(word, "-h");
}

const char *option_from_environment(const char *name)
{
    const char *value = getenv(name);

    return value && *value ? value : NULL;
}

/* A row of a table, with its term taken apart. */
struct option {
    const struct option_row *row;
    char letter;       /* 0 if there is no short form */
    char name[32];     /* with its dashes */
    const char *value; /* its placeholder; NULL for a flag */
    bool given;
};

struct parser {
    const struct command *command;
    struct arguments *arguments;
    struct option options[OPTIONS_MAX + 1]; /* ends with a NULL row */
    size_t count;
};

static void add_options(struct parser *parser, const struct option_row *row)
{
    for (; row && row->term && parser->count < OPTIONS_MAX; row++) {
        struct option *option = &parser->options[parser->count++];
        const char *name = strstr(row->term, "--");
        const int length = (int)strcspn(name, " ");

        *option = (struct option){row, name == row->term ? '\0' : row->term[1],
                                  .value = name[length] ? name + length + 1 : NULL};
        snprintf(option->name, sizeof(option->name), "%.*s", length, name);
    }
}

void help_print_row(const char *term, const char *text)
{
    printf("  %-24s  %s\n", term, text);
}

static void print_examples(const char *examples)
{
    for (int length; *examples; examples += length + (examples[length] == '\n')) {
        length = (int)strcspn(examples, "\n");
        printf("  %.*s\n", length, examples);
    }
}

static const char *usage_of(const struct command *command)
{
    return command->usage ? command->usage : "[options]";
}

static void print_help(const struct parser *parser)
{
    const struct command *command = parser->command;

    printf("Usage: mayfly %s %s\n\n%s\nOptions, with their defaults:\n", command->name,
           usage_of(command), command->description);
    for (const struct option *option = parser->options; option->row; option++) {
        const struct option_row *row = option->row;
        char text[160];

        if (!row->help)
            continue;
        /* A text that ends in brackets describes its default itself. */
        const bool add_default = row->fallback && row->help[strlen(row->help) - 1] != ')';
        snprintf(text, sizeof(text), add_default ? "%s (%s)" : "%s", row->help, row->fallback);
        help_print_row(row->term, text);
    }
    printf("\nExamples:\n");
    print_examples(command->examples);
}

/* Finds the option that the first `length` bytes of `word` name, such as "--json". */
static struct option *find_name(struct parser *parser, const char *word, size_t length)
{
    struct option *found = NULL;
    unsigned matches = 0;

    for (struct option *option = parser->options; option->row; option++) {
        if (strncmp(option->name, word, length) != 0)
            continue;
        if (!option->name[length])
            return option;
        found = option;
        matches++;
    }
    return matches == 1 && !parser->command->exact_names ? found : NULL;
}

static struct option *find_letter(struct parser *parser, char letter)
{
    for (struct option *option = parser->options; option->row; option++) {
        if (option->letter == letter)
            return option;
    }
    return NULL;
}

/* `letter` is the unknown one in a group such as -it, or 0. */
static int fail_unknown(const struct parser *parser, const char *given, char letter,
                        struct error *err)
{
    struct suggestion word = {given, .length = strcspn(given, "=")};
    const char *command = parser->command->name;

    for (const struct option *option = parser->options; option->row; option++) {
        if (option->row->help)
            suggestion_offer(&word, option->name);
    }
    if (word.best)
        return fail(err, ERROR_BAD_USAGE, "unknown option %.*s: did you mean %s?", (int)word.length,
                    given, word.best);
    const char short_form[] = {'-', letter, '\0'};
    return fail(err, ERROR_BAD_USAGE, "unknown option %.*s: 'mayfly %s --help' lists them",
                (int)word.length, letter ? short_form : given, command);
}

static int apply(struct option *option, const char *value, struct error *err)
{
    option->given = true;
    if (option->row->read(option->row->target, value, err) < 0)
        return fail_within(err, "%s", option->name);
    return 0;
}

/* `value` is what followed "=". If it is NULL, an option that needs a value takes the next word. */
static int take_value(struct parser *parser, struct option *option, const char *value,
                      struct error *err)
{
    const char *next = *parser->arguments->rest;

    if (value && !option->value)
        return fail(err, ERROR_BAD_USAGE, "%s takes no value", option->name);
    if (value || !option->value)
        return apply(option, value, err);
    if (!next || !strcmp(next, "--"))
        return fail(err, ERROR_BAD_USAGE, "%s needs a value: %s", option->name, option->value);
    parser->arguments->rest++;
    return apply(option, next, err);
}

/* Takes "--name", or a group of letters of which only the last may have a value. */
static int take_option(struct parser *parser, const char *word, struct error *err)
{
    const size_t length = strcspn(word, "=");
    const char *value = word[length] ? word + length + 1 : NULL;
    struct option *option;

    if (word[1] == '-' || length == 1) {
        option = find_name(parser, word, length);
        return option ? take_value(parser, option, value, err) : fail_unknown(parser, word, 0, err);
    }
    for (size_t i = 1; i < length; i++) {
        const bool is_last = i + 1 == length;

        option = find_letter(parser, word[i]);
        if (!option || (option->value && !is_last))
            return fail_unknown(parser, word, option ? '\0' : word[i], err);
        if (take_value(parser, option, is_last ? value : NULL, err) < 0)
            return -1;
    }
    return 0;
}

static int apply_fallbacks(struct parser *parser, struct error *err)
{
    for (struct option *option = parser->options; option->row; option++) {
        const char *value = option->given ? NULL : option->row->fallback;

        if (value && *value == '$')
            value = option_from_environment(value + 1);
        if (value && apply(option, value, err) < 0)
            return -1;
    }
    return 0;
}

int options_parse(const struct command *command, char **argv, struct arguments *arguments,
                  struct error *err)
{
    const struct option_row *help =
        OPTIONS({"-h, --help", option_flag, &arguments->help, "print the help", NULL});
    struct parser parser = {command, .arguments = arguments};
    bool options_ended = false;
    int count = 0;

    *arguments = (struct arguments){.operands = argv, .rest = argv + 1};
    add_options(&parser, help);
    add_options(&parser, command->options);
    add_options(&parser, command->more_options);
    argv[0] = NULL;
    while (*arguments->rest && !arguments->help && !(options_ended && command->takes_command)) {
        char *word = *arguments->rest;
        const bool is_option = !options_ended && word[0] == '-' && word[1];

        if (!is_option && count == command->operands_max && command->takes_command)
            break;
        arguments->rest++;
        if (is_option && !strcmp(word, "--")) {
            options_ended = true;
        } else if (is_option) {
            if (take_option(&parser, word, err) < 0)
                return -1;
        } else if (count == command->operands_max) {
            return fail(err, ERROR_BAD_USAGE, "unexpected argument '%s': see 'mayfly %s --help'",
                        word, command->name);
        } else {
            argv[count++] = word;
            argv[count] = NULL;
        }
    }
    if (arguments->help) {
        print_help(&parser);
        return 0;
    }
    if (count >= command->operands_min)
        return apply_fallbacks(&parser, err);
    if (command->needs)
        return fail(err, ERROR_BAD_USAGE, "'mayfly %s' needs %s", command->name, command->needs);
    return fail(err, ERROR_BAD_USAGE, "usage: mayfly %s %s", command->name, usage_of(command));
}

static const char *last_word(const struct command *command)
{
    const char *space = strrchr(command->name, ' ');

    return space ? space + 1 : command->name;
}

static int print_actions(const struct command *command)
{
    printf("Usage: mayfly %s ACTION [options]\n\n%s\n"
           "'mayfly %s ACTION --help' lists an action's options.\n\nActions:\n",
           command->name, command->description, command->name);
    for (const struct command *const *action = command->actions; *action; action++)
        help_print_row(last_word(*action), (*action)->summary);
    printf("\nExamples:\n");
    for (const struct command *const *action = command->actions; *action; action++)
        print_examples((*action)->examples);
    return 0;
}

/* Returns the action of `command` that `given` names. */
static const struct command *find_action(const struct command *command, const char *given,
                                         struct error *err)
{
    const char *noun = command->action_noun ? command->action_noun : "action";
    const char *space = *command->name ? " " : "";
    struct suggestion word = {given, .length = given ? strlen(given) : 0};

    for (const struct command *const *each = command->actions; given && *each; each++) {
        if (!strcmp(given, last_word(*each)) || ((*each)->alias && !strcmp(given, (*each)->alias)))
            return *each;
        suggestion_offer(&word, last_word(*each));
    }
    if (given)
        suggestion_offer(&word, "--help");
    if (!given)
        error_set(err, ERROR_BAD_USAGE, "no %s given: 'mayfly %s%s--help' lists them", noun,
                  command->name, space);
    else if (word.best)
        error_set(err, ERROR_BAD_USAGE, "unknown %s '%s': did you mean '%s'?", noun, given,
                  word.best);
    else
        error_set(err, ERROR_BAD_USAGE, "unknown %s '%s': 'mayfly %s%s--help' lists them", noun,
                  given, command->name, space);
    return NULL;
}

int command_dispatch(const struct command *command, char **argv, struct error *err)
{
    struct arguments arguments;

    for (; command->actions; argv++) {
        if (argv[1] && option_is_help(argv[1]))
            return print_actions(command);
        if (!(command = find_action(command, argv[1], err)))
            return -1;
    }
    if (command->main)
        return command->main(command, argv, err);
    if (options_parse(command, argv, &arguments, err) < 0)
        return -1;
    return arguments.help ? 0 : command->run(arguments.operands, err);
}
