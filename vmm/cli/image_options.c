#include "vmm/cli/image_options.h"

#include <ctype.h>
#include <stdio.h>
#include <string.h>

#include "vmm/base/document.h"

static void print_notice(const char *message)
{
    fprintf(stderr, "mayfly: %s\n", message);
}

struct image_arguments image_arguments = {
    .options = {.show_progress = true, .notice = print_notice}};

int image_read_quiet(void *target, const char *value, struct error *err)
{
    (void)target;
    image_arguments.options.show_progress = false;
    return option_flag(&image_arguments.quiet, value, err);
}

/* The readers below take a member's name as their target, and set that member of this object. */
static json_object *settings(void)
{
    if (!image_arguments.options.settings)
        image_arguments.options.settings = json_new_object();
    return image_arguments.options.settings;
}

/* As in a Dockerfile: a JSON array is the arguments, and other text is a line for the shell. */
static int set_command(void *key, const char *text, struct error *err)
{
    const char *start = text + strspn(text, " \t");

    if (*start != '[') {
        json_object *words = json_new_array();

        if (*start) {
            json_append_text(words, "/bin/sh");
            json_append_text(words, "-c");
            json_append_text(words, text);
        }
        json_set(settings(), key, words);
        return 0;
    }
    SCOPED_JSON json_object *words = NULL;
    bool valid = document_parse(text, strlen(text), &words, err) == 0;
    for (size_t i = 0; valid && i < json_object_array_length(words); i++)
        valid = json_text(json_object_array_get_idx(words, i));
    if (!valid)
        return fail(err, ERROR_BAD_USAGE, "%s is not a JSON array of strings", text);
    json_set(settings(), key, json_object_get(words));
    return 0;
}

static int set_imports(void *key, const char *text, struct error *err)
{
    for (const char *at = text; *at; at++) {
        if (!isalnum((unsigned char)*at) && !strchr("_., ", *at))
            return fail(err, ERROR_BAD_USAGE, "'%s' is not names of modules with commas between",
                        text);
    }
    json_set_text(settings(), key, text);
    return 0;
}

static int set_text(void *key, const char *value, struct error *err)
{
    (void)err;
    json_set_text(settings(), key, value);
    return 0;
}

static int add_variable(void *key, const char *value, struct error *err)
{
    if (*value == '=' || !strchr(value, '='))
        return fail(err, ERROR_BAD_USAGE, "'%s' is not NAME=VALUE", value);
    if (!json_get(settings(), key, json_type_array))
        json_set(settings(), key, json_new_array());
    json_append_text(json_get(settings(), key, json_type_array), value);
    return 0;
}

const struct option_row image_setting_options[] = {
    {"--set-env NAME=VALUE", add_variable, (char[]){"env"},
     "a variable for the image to keep; repeatable", NULL},
    {"--set-user USER[:GROUP]", set_text, (char[]){"user"}, "the image's user", NULL},
    {"--set-workdir GUEST", set_text, (char[]){"workdir"}, "its working directory", NULL},
    {"--set-entrypoint COMMAND", set_command, (char[]){"entrypoint"},
     "a JSON array, or a line for /bin/sh", NULL},
    {"--set-cmd COMMAND", set_command, (char[]){"cmd"}, "the same; '' clears either", NULL},
    {"--set-warm-up COMMAND", set_command, (char[]){"warm_up"},
     "on kvm, runs once before its template is saved", NULL},
    {"--set-warm-imports MODULE,...", set_imports, (char[]){"warm_imports"},
     "on kvm, sessions find Python with these imported", NULL},
    {0},
};
