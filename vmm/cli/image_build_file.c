#include "vmm/cli/image_build_file.h"

#include <string.h>
#include <unistd.h>

#include "vmm/base/json_list.h"
#include "vmm/base/memory.h"
#include "vmm/cli/build_progress.h"
#include "vmm/cli/display.h"
#include "vmm/cli/image_recipe.h"
#include "vmm/cli/image_report.h"
#include "vmm/cli/run_console.h"

static int choose_style(const struct run_options *options, const char *asked,
                        enum progress_style *style, struct error *err)
{
    const bool is_terminal =
        isatty(STDERR_FILENO) && strcmp(option_from_environment("TERM") ?: "", "dumb") != 0;

    if (asked && !text_list_has((const char *const[]){"auto", "plain", "tty", NULL}, asked))
        return fail(err, ERROR_BAD_USAGE, "--progress is auto, plain or tty");
    if (image_arguments.quiet || (options->json && !asked))
        *style = PROGRESS_NONE;
    else if (asked && strcmp(asked, "auto") != 0)
        *style = strcmp(asked, "tty") ? PROGRESS_PLAIN : PROGRESS_TERMINAL;
    else
        *style = is_terminal ? PROGRESS_TERMINAL : PROGRESS_PLAIN;
    return 0;
}

static bool is_secret(const struct run_options *options, const char *argument)
{
    const size_t length = strcspn(argument, "=");

    for (size_t i = 0; i < options->secrets.count; i++) {
        const char *secret = options->secrets.words[i];

        if (!strncmp(secret, argument, length) && secret[length] == '@')
            return true;
    }
    return false;
}

/* A NAME with no value takes this process's. Under a policy, that could be one of its secrets. */
static int read_arguments(const struct run_options *options, const struct word_list *given,
                          json_object *arguments, struct error *err)
{
    for (size_t i = 0; i < given->count; i++) {
        const char *word = given->words[i];

        if (is_secret(options, word))
            return fail(err, ERROR_BAD_USAGE,
                        "%.*s is a --secret, and as a --build-arg the build would see its value",
                        (int)strcspn(word, "="), word);
        if (strchr(word, '=')) {
            json_append_text(arguments, word);
        } else if (options->policy) {
            return fail(err, ERROR_BAD_USAGE, "under a policy, --build-arg %.100s needs =VALUE",
                        word);
        } else if (getenv(word)) {
            SCOPED_FREE char *argument = text_format("%s=%s", word, getenv(word));
            json_append_text(arguments, argument);
        }
    }
    return 0;
}

static int build(struct run_options *options, const struct build_file_options *own,
                 struct build_result *result, struct error *err)
{
    SCOPED(build_progress_free) struct build_progress progress = {0};
    SCOPED_JSON json_object *arguments = json_new_array();
    struct image_recipe recipe;

    if (choose_style(options, own->progress, &progress.style, err) < 0 ||
        run_console_prepare(options, err) < 0 ||
        read_arguments(options, &own->arguments, arguments, err) < 0)
        return -1;
    SCOPED_FREE const char **argument_list = json_text_list(arguments, 0);
    SCOPED_JSON json_object *settings =
        json_object_get(image_arguments.options.settings) ?: json_new_object();
    struct build_request request = {
        .name = options->operand,
        .sandbox = options->request,
        .context = options->operands[1],
        .file = own->file,
        .arguments = argument_list,
        .target = own->target,
        .no_cache = own->no_cache,
        .image = image_arguments.options,
        /* The document has a failed command's output. */
        .hooks = {options->json && !own->progress ? NULL : build_progress_report,
                  .context = &progress}};
    request.image.settings = settings;
    request.image.show_progress = progress.style == PROGRESS_TERMINAL;
    if (!request.context && image_recipe_prepare(&recipe, own->recipe, &request, err) < 0)
        return -1;
    return build_image(&request, result, err);
}

static void print_document(const struct build_result *result, const struct error *failure)
{
    SCOPED_JSON json_object *document = json_new_object();
    json_object *error = failure ? json_new_object() : NULL;

    if (failure) {
        json_set_text(error, "code", error_code_name(failure->code));
        json_set_text(error, "message", failure->message);
    }
    json_set_flag(document, "ok", !failure);
    json_set(document, "built", json_object_get(result->record));
    json_set(document, "steps", json_object_get(result->steps) ?: json_new_array());
    json_set(document, "failed", *result->failed.id ? sandbox_result_json(&result->failed) : NULL);
    json_set(document, "error", error);
    image_report_json(document);
}

int image_build_file(struct run_options *options, const struct build_file_options *own)
{
    SCOPED_BUILD_RESULT struct build_result result = BUILD_RESULT_INIT;
    struct error err;
    const bool is_built = build(options, own, &result, &err) == 0;

    if (options->json)
        print_document(&result, is_built ? NULL : &err);
    run_console_die_if_signalled();
    if (!options->json && is_built)
        image_report_stored(result.record);
    else if (!options->json)
        display_error(&err);
    return is_built            ? 0
           : *result.failed.id ? sandbox_result_exit_status(&result.failed)
                               : EXIT_MAYFLY;
}
