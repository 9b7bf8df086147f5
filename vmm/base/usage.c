#include "vmm/base/usage.h"

#include <stdio.h>
#include <string.h>

bool usage_is_help(const char *word)
{
    return !strcmp(word, "--help") || !strcmp(word, "-h");
}

void usage_print_title(const char *title)
{
    printf("\n%s:\n", title);
}

void usage_print_row(const char *term, const char *text)
{
    printf("  %-24s  %s\n", term, text);
}

void usage_begin_options(void)
{
    usage_print_title("Options, with their defaults");
    usage_print_option('h', "help", NULL, "print the help");
}

void usage_print_option(char letter, const char *name, const char *value, const char *text)
{
    const char short_form[] = {'-', letter, ',', ' ', '\0'};
    char term[64];

    snprintf(term, sizeof(term), "%s--%s%s%s", letter ? short_form : "", name, value ? " " : "",
             value ? value : "");
    usage_print_row(term, text);
}

void usage_print_examples(const char *examples)
{
    while (*examples) {
        const int length = (int)strcspn(examples, "\n");

        printf("  %.*s\n", length, examples);
        examples += length + (examples[length] == '\n');
    }
}

int usage_fail_unknown(const char *kind, const struct suggestion *word, const char *command,
                       struct error *err)
{
    if (word->best)
        return fail(err, ERROR_BAD_USAGE, "unknown %s '%.*s': did you mean '%s'?", kind,
                    (int)word->length, word->given, word->best);
    return fail(err, ERROR_BAD_USAGE, "unknown %s '%.*s': 'mayfly %s%s--help' lists them", kind,
                (int)word->length, word->given, command, *command ? " " : "");
}

int usage_fail_option(const struct suggestion *word, const char *command, struct error *err)
{
    if (word->best)
        return fail(err, ERROR_BAD_USAGE, "unknown option %.*s: did you mean --%s?",
                    (int)word->length, word->given, word->best + strspn(word->best, "-"));
    return fail(err, ERROR_BAD_USAGE, "unknown option %.*s: 'mayfly %s%s--help' lists them",
                (int)word->length, word->given, command, *command ? " " : "");
}

int usage_fail_getopt(int found, const struct option *known, char **argv, const char *command,
                      struct error *err)
{
    /* In a group of short options, optind has not yet moved past the argument with the bad one. */
    const char letter[] = {'-', (char)optopt, '\0'};
    const char *given = optopt && optopt < USAGE_FIRST_OPTION ? letter : argv[optind - 1];
    struct suggestion word = {given, .length = strcspn(given, "=")};

    if (found == ':')
        return fail(err, ERROR_BAD_USAGE, "%s needs a value", given);
    if (optopt >= USAGE_FIRST_OPTION)
        return fail(err, ERROR_BAD_USAGE, "%.*s takes no value", (int)word.length, given);
    for (; known->name; known++)
        suggestion_offer(&word, known->name);
    return usage_fail_option(&word, command, err);
}
