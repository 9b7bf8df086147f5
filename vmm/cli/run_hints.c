#include "vmm/cli/run_hints.h"

#include <string.h>

#include "vmm/base/suggest.h"
#include "vmm/image/store.h"

static void add_hint(const struct suggestion *word, struct error *error)
{
    if (word->best)
        error_set(error, error->code, "%s (did you mean '%s'?)", error->message, word->best);
}

static void hint_at_tool(const struct policy *policy, const char *name, struct error *error)
{
    struct suggestion word = {name, .length = strlen(name)};

    for (const struct tool *tool = policy->tools; tool; tool = tool->next)
        suggestion_offer(&word, tool->name);
    add_hint(&word, error);
}

static void hint_at_image(const char *name, struct error *error)
{
    struct suggestion word = {name, .length = strlen(name)};
    struct error ignored;
    SCOPED_JSON json_object *stored = image_store_list(&ignored);

    suggestion_offer(&word, IMAGE_DEFAULT);
    for (size_t i = 0; stored && i < json_object_array_length(stored); i++)
        suggestion_offer(&word, json_get_text(json_object_array_get_idx(stored, i), "name"));
    add_hint(&word, error);
}

void run_hints_add(const struct run_options *options, struct sandbox_result *result)
{
    const struct sandbox_request *request = &options->request;
    const struct policy *policy = options->policy;

    if (!sandbox_result_has_error(result))
        return;
    if (!policy && request->image && result->error.code == ERROR_IMAGE_NOT_FOUND)
        hint_at_image(request->image, &result->error);
    if (policy && request->tool && result->status == STATUS_DENIED &&
        !policy_tool(policy, request->tool))
        hint_at_tool(policy, request->tool, &result->error);
}
