#include "vmm/cli/image_options.h"

#include <ctype.h>
#include <stdio.h>
#include <string.h>

#include "vmm/base/document.h"
#include "vmm/base/units.h"
#include "vmm/base/usage.h"

#define SETTING_PREFIX "set-"

static const struct {
    const char *name;
    const char *value;
    enum image_option kind;
    const char *help;
} known[] = {
    {"help", NULL, IMAGE_OPTION_HELP, NULL},
    {"select", "NAME", IMAGE_OPTION_SELECT, "which image, by tag or digest, if PATH holds several"},
    {"plain-http", NULL, IMAGE_OPTION_PLAIN_HTTP,
     "allow HTTP without TLS, which otherwise only loopback may use"},
    {SETTING_PREFIX "env", "NAME=VALUE", IMAGE_OPTION_SETTING,
     "a variable for the image to keep; repeatable"},
    {SETTING_PREFIX "user", "USER[:GROUP]", IMAGE_OPTION_SETTING, "the image's user"},
    {SETTING_PREFIX "workdir", "GUEST", IMAGE_OPTION_SETTING, "its working directory"},
    {SETTING_PREFIX "entrypoint", "COMMAND", IMAGE_OPTION_SETTING,
     "a JSON array, or a line for /bin/sh"},
    {SETTING_PREFIX "cmd", "COMMAND", IMAGE_OPTION_SETTING, "the same; '' clears either"},
    {SETTING_PREFIX "warm-up", "COMMAND", IMAGE_OPTION_SETTING,
     "on kvm, runs once before its template is saved"},
    {SETTING_PREFIX "warm-imports", "MODULE,...", IMAGE_OPTION_SETTING,
     "on kvm, sessions find Python with these imported"},
    {"max-size", "SIZE", IMAGE_OPTION_MAX_SIZE,
     "unpacked (1G plus 100 times the packed size, up to 64G)"},
    {"json", NULL, IMAGE_OPTION_JSON, "print JSON"},
    {"quiet", NULL, IMAGE_OPTION_QUIET, "print less: no progress, and only the names in a list"},
};

void image_options_print(int allowed)
{
    usage_begin_options();
    for (size_t i = 0; i < ARRAY_LEN(known); i++) {
        if ((int)known[i].kind & (allowed | IMAGE_OPTION_QUIET))
            usage_print_option(known[i].kind == IMAGE_OPTION_QUIET ? 'q' : '\0', known[i].name,
                               known[i].value, known[i].help);
    }
}

static void print_notice(const char *message)
{
    fprintf(stderr, "mayfly: %s\n", message);
}

struct image_arguments image_arguments_new(void)
{
    return (struct image_arguments){
        .options = {.settings = json_new_object(), .show_progress = true, .notice = print_notice}};
}

void image_arguments_destroy(struct image_arguments *arguments)
{
    json_release(&arguments->options.settings);
}

/* As in a Dockerfile: a JSON array is the arguments, and other text is a line for the shell. */
static int set_command(json_object *settings, const char *key, const char *text, struct error *err)
{
    const char *start = text + strspn(text, " \t");

    if (*start != '[') {
        json_object *words = json_new_array();

        if (*start) {
            json_append_text(words, "/bin/sh");
            json_append_text(words, "-c");
            json_append_text(words, text);
        }
        json_set(settings, key, words);
        return 0;
    }
    SCOPED_JSON json_object *words = NULL;
    bool valid = document_parse(text, strlen(text), &words, err) == 0;
    for (size_t i = 0; valid && i < json_object_array_length(words); i++)
        valid = json_text(json_object_array_get_idx(words, i));
    if (!valid)
        return fail(err, ERROR_BAD_USAGE, "%s is not a JSON array of strings", text);
    json_set(settings, key, json_object_get(words));
    return 0;
}

static int set_imports(json_object *settings, const char *text, struct error *err)
{
    for (const char *at = text; *at; at++) {
        if (!isalnum((unsigned char)*at) && !strchr("_., ", *at))
            return fail(err, ERROR_BAD_USAGE, "'%s' is not names of modules with commas between",
                        text);
    }
    json_set_text(settings, "warm_imports", text);
    return 0;
}

static int take_setting(json_object *settings, const char *key, const char *value,
                        struct error *err)
{
    if (strcmp(key, "warm-up") == 0)
        return set_command(settings, "warm_up", value, err);
    if (strcmp(key, "warm-imports") == 0)
        return set_imports(settings, value, err);
    if (strcmp(key, "entrypoint") == 0 || strcmp(key, "cmd") == 0)
        return set_command(settings, key, value, err);
    if (strcmp(key, "env") != 0) {
        json_set_text(settings, key, value);
        return 0;
    }
    if (*value == '=' || !strchr(value, '='))
        return fail(err, ERROR_BAD_USAGE, "'%s' is not NAME=VALUE", value);
    if (!json_get(settings, key, json_type_array))
        json_set(settings, key, json_new_array());
    json_append_text(json_get(settings, key, json_type_array), value);
    return 0;
}

int image_arguments_take(struct image_arguments *arguments, const char *name, const char *value,
                         struct error *err)
{
    struct image_options *options = &arguments->options;

    if (strncmp(name, SETTING_PREFIX, strlen(SETTING_PREFIX)) == 0)
        return take_setting(options->settings, name + strlen(SETTING_PREFIX), value, err);
    if (strcmp(name, "max-size") == 0) {
        if (units_parse_size(value, &options->max_size, err) < 0)
            return -1;
        return options->max_size ? 0 : fail(err, ERROR_BAD_USAGE, "the size must be more than 0");
    }
    if (strcmp(name, "select") == 0)
        options->select = value;
    options->plain_http |= strcmp(name, "plain-http") == 0;
    arguments->help |= strcmp(name, "help") == 0;
    arguments->json |= strcmp(name, "json") == 0;
    arguments->quiet |= strcmp(name, "quiet") == 0;
    options->show_progress = !arguments->quiet;
    return 0;
}

int image_arguments_parse(struct image_arguments *arguments, int allowed, const char *command,
                          int argc, char **argv, struct error *err)
{
    struct option table[ARRAY_LEN(known) + 1] = {0};
    size_t count = 0;
    int option;
    int index = 0;

    for (size_t i = 0; i < ARRAY_LEN(known); i++) {
        if ((int)known[i].kind & (allowed | IMAGE_OPTION_HELP | IMAGE_OPTION_QUIET))
            table[count++] =
                (struct option){known[i].name, known[i].value != NULL, NULL, (int)known[i].kind};
    }
    optind = 0;
    while ((option = getopt_long(argc, argv, ":hq", table, &index)) != -1) {
        const char *name = table[index].name;

        if (option == ':' || option == '?')
            return usage_fail_getopt(option, table, argv, command, err);
        if (option == 'h' || option == 'q')
            name = option == 'h' ? "help" : "quiet";
        if (image_arguments_take(arguments, name, optarg, err) < 0)
            return fail_within(err, "--%s", name);
    }
    return optind;
}
