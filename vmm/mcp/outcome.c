#include "vmm/mcp/outcome.h"

#include <string.h>

#include "vmm/base/memory.h"
#include "vmm/base/unicode.h"
#include "vmm/mcp/catalog.h"

/* The official clients drop a connection that sends a line of over 10M. */
#define OUTCOME_MAX (9 * MIB)

static json_object *new_outcome(bool is_error)
{
    json_object *outcome = json_new_object();

    json_set(outcome, "content", json_new_array());
    json_set_flag(outcome, "isError", is_error);
    return outcome;
}

static void add_text(json_object *outcome, const char *label, const char *text, size_t size)
{
    SCOPED_BUFFER struct buffer whole = {0};
    json_object *block = json_new_object();

    buffer_printf(&whole, "%s", label);
    unicode_append_valid(&whole, text, size);
    json_set_text(block, "type", "text");
    json_set(block, "text", json_object_new_string_len(whole.data, (int)whole.size));
    json_append(json_get(outcome, "content", json_type_array), block);
}

static void add_json(json_object *outcome, const char *label, json_object *value)
{
    size_t size;
    const char *text = json_format(value, false, &size);

    add_text(outcome, label, text, size);
}

static void add_stream(json_object *outcome, const char *label, json_object *text)
{
    if (json_object_get_string_len(text) > 0)
        add_text(outcome, label, json_object_get_string(text),
                 (size_t)json_object_get_string_len(text));
}

json_object *mcp_outcome_of_error(const struct error *err)
{
    json_object *outcome = new_outcome(true);

    add_text(outcome, "", err->message, strlen(err->message));
    return outcome;
}

static bool is_empty(json_object *value)
{
    return !value ||
           (json_object_is_type(value, json_type_boolean) && !json_object_get_boolean(value)) ||
           (json_object_is_type(value, json_type_array) && json_object_array_length(value) == 0);
}

/* Copies the members that are not null, false or empty, since each costs a model tokens. */
static json_object *pick(json_object *document, const char *const *keys)
{
    json_object *picked = json_new_object();

    json_set_flag(picked, "ok", json_get_flag(document, "ok"));
    for (; *keys; keys++) {
        json_object *value = json_object_object_get(document, *keys);
        if (!is_empty(value) &&
            (strcmp(*keys, "skipped_omitted") != 0 || json_object_get_int64(value) > 0))
            json_set(picked, *keys, json_object_get(value));
    }
    return picked;
}

#define STATUS_KEYS                                                                                \
    "status", "exit_code", "signal", "limit", "error", "denials", "file_errors", "skipped",        \
        "skipped_omitted"

static void add_run(json_object *outcome, json_object *document)
{
    json_object *shown =
        pick(document, (const char *[]){STATUS_KEYS, "stdout", "stderr", "stdout_truncated",
                                        "stderr_truncated", "files", NULL});

    json_set(outcome, "structuredContent", shown);
    add_json(outcome, "", shown);
}

static void add_output(json_object *outcome, const struct tool *tool, json_object *output)
{
    json_object *shown = json_object_get(output);

    if (!mcp_catalog_output_is_whole(tool)) {
        json_object *wrapper = json_new_object();
        json_set(wrapper, "output", shown);
        shown = wrapper;
    }
    json_set(outcome, "structuredContent", shown);
    add_json(outcome, "", shown);
}

/* A failure has no structured content: clients would validate it against the tool's output
 * schema. */
static void add_call(json_object *outcome, const struct tool *tool, json_object *document)
{
    SCOPED_JSON json_object *ending = pick(document, (const char *[]){STATUS_KEYS, NULL});
    json_object *output = json_object_object_get(document, "output");
    json_object *files = json_get(document, "files", json_type_array);
    json_object *denials = json_get(document, "denials", json_type_array);
    json_object *skipped = json_get(document, "skipped", json_type_array);
    const bool ok = json_get_flag(document, "ok");

    if (!ok)
        add_json(outcome, "", ending);
    if (ok && (tool->output_schema || json_object_is_type(output, json_type_object)))
        add_output(outcome, tool, output);
    else
        add_stream(outcome, ok ? "" : "stdout:\n", json_get(document, "stdout", json_type_string));
    if (json_get_flag(document, "stdout_truncated"))
        add_text(outcome, "The output was cut at the tool's max_output.", "", 0);
    add_stream(outcome, "stderr:\n", json_get(document, "stderr", json_type_string));
    if (!is_empty(files))
        add_json(outcome, "Saved: ", files);
    if (ok && !is_empty(skipped))
        add_json(outcome, "Left out: ", skipped);
    if (ok && !is_empty(denials))
        add_json(outcome, "Denied: ", denials);
}

json_object *mcp_outcome(const struct sandbox_request *request, const struct sandbox_result *result)
{
    SCOPED_JSON json_object *document = sandbox_result_json(result);
    json_object *outcome = new_outcome(!sandbox_result_is_ok(result));
    json_object *meta = json_new_object();
    struct error err;
    size_t size;

    if (request->tool)
        add_call(outcome, policy_tool(request->policy, request->tool), document);
    else
        add_run(outcome, document);
    json_format(outcome, false, &size);
    if (size > OUTCOME_MAX) {
        json_release(&outcome);
        error_set(&err, ERROR_TOO_LARGE,
                  "the call ran, but its result is over %s, more than MCP clients read: have it "
                  "write a file, and save that",
                  units_format_size(OUTCOME_MAX).text);
        outcome = mcp_outcome_of_error(&err);
    }
    json_set(meta, "mayfly/result",
             pick(document, (const char *[]){"id", "status", "usage", "sandbox", NULL}));
    json_set(outcome, "_meta", meta);
    return outcome;
}
