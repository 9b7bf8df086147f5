#include "vmm/mcp/outcome.h"

#include <inttypes.h>
#include <string.h>

#include "vmm/protocol/guest_text.h"

/* The official clients drop a connection that sends a line of over 10M. */
#define OUTCOME_MAX (9 * MIB)

static void add_stream(json_object *outcome, const char *label, json_object *text)
{
    if (json_object_get_string_len(text) > 0)
        mcp_add_text(outcome, label, json_object_get_string(text),
                     (size_t)json_object_get_string_len(text));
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
                                        "stderr_truncated", "files", "note", NULL});

    if (json_get_text(document, "lasting"))
        json_set_text(shown, "sandbox", json_get_text(document, "lasting"));
    json_set(outcome, "structuredContent", shown);
    mcp_add_json(outcome, "", shown);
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
    mcp_add_json(outcome, "", shown);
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
        mcp_add_json(outcome, "", ending);
    if (ok && (tool->output_schema || json_object_is_type(output, json_type_object)))
        add_output(outcome, tool, output);
    else
        add_stream(outcome, ok ? "" : "stdout:\n", json_get(document, "stdout", json_type_string));
    add_stream(outcome, "stderr:\n", json_get(document, "stderr", json_type_string));
    if (!is_empty(files))
        mcp_add_json(outcome, "Files: ", files);
    if (ok && !is_empty(skipped))
        mcp_add_json(outcome, "Left out: ", skipped);
    if (ok && !is_empty(denials))
        mcp_add_json(outcome, "Denied: ", denials);
}

/* Shortens a stream of over `limit` bytes to its head and its tail, where a summary would be. */
static void shorten(json_object *document, const struct output_tail *tail,
                    const struct sandbox_result *result, size_t stream, size_t limit)
{
    const struct buffer *head = &result->process.outputs[stream].bytes;
    const struct fifo *last = &tail->streams[stream];
    SCOPED_BUFFER struct buffer text = {0};

    /* The result has nothing of a stream that the policy withholds, but the tail does. */
    if (head->size == 0 || tail->sizes[stream] <= limit)
        return;
    size_t end_size = MIN(limit / 2, fifo_size(last));
    const size_t head_size = text_whole_size(head->data, MIN(head->size, limit - end_size));
    const char *end = fifo_front(last) + fifo_size(last) - end_size;
    for (int i = 0; i < 3 && end_size > 0 && (*end & 0xc0) == 0x80; i++, end_size--)
        end++;
    buffer_append(&text, head->data, head_size);
    buffer_printf(&text, "\n[... %" PRIu64 " bytes left out ...]\n",
                  tail->sizes[stream] - head_size - end_size);
    buffer_append(&text, end, end_size);
    json_set(document, stream ? "stderr" : "stdout", json_new_valid_text(text.data, text.size));
    json_set_flag(document, stream ? "stderr_truncated" : "stdout_truncated", true);
}

/* Returns NULL if it is too large for a client. */
static json_object *render(const struct mcp_arguments *parsed, const struct sandbox_result *result,
                           json_object *document, size_t stream_max)
{
    SCOPED_JSON json_object *outcome = mcp_new_outcome(!sandbox_result_is_ok(result));
    size_t size;

    for (size_t stream = 0; stream < ARRAY_LEN(result->process.outputs); stream++)
        shorten(document, &parsed->tail, result, stream, stream_max);
    if (parsed->request.tool)
        add_call(outcome, parsed->tool, document);
    else
        add_run(outcome, document);
    mcp_collected_show(&parsed->collected, json_get(document, "files", json_type_array),
                       parsed->tool && parsed->tool->output_schema, outcome);
    json_format(outcome, false, &size);
    return size > OUTCOME_MAX ? NULL : TAKE(outcome);
}

/* Takes `about`. */
static void set_meta(json_object *outcome, json_object *about)
{
    json_object *meta = json_new_object();

    json_set(meta, "mayfly/result", about);
    json_set(outcome, "_meta", meta);
}

json_object *mcp_outcome(const struct mcp_arguments *parsed, const struct sandbox_result *result,
                         const char *sandbox, const char *note)
{
    SCOPED_JSON json_object *document = sandbox_result_json(result);
    const size_t stream_max = result->limits.of[LIMIT_OF_MAX_OUTPUT];
    struct error err;

    json_set_text(document, "lasting", sandbox);
    json_set_text(document, "note", note);
    json_object *outcome = render(parsed, result, document, stream_max);
    if (!outcome)
        outcome = render(parsed, result, document, MIN(stream_max, MCP_TEXT_DEFAULT));
    if (!outcome) {
        error_set(&err, ERROR_TOO_LARGE,
                  "the call ran, but its result is over %s, more than MCP clients read",
                  units_format_size(OUTCOME_MAX).text);
        outcome = mcp_outcome_of_error(&err);
    }
    set_meta(outcome, pick(document, (const char *[]){"id", "status", "usage", "sandbox", NULL}));
    return outcome;
}

void mcp_outcome_name_sandbox(json_object *outcome, const char *id)
{
    json_object *about = json_new_object();

    json_set_text(about, "id", id);
    set_meta(outcome, about);
}
