#include "vmm/review/suggest_text.h"

#include <inttypes.h>
#include <string.h>

#include "vmm/base/unicode.h"

#define LINE_WIDTH 100
#define INDENT 2

/* Line ends are among what this escapes. In a JSON string, the escapes keep its meaning. */
static void append_visible(struct buffer *text, const char *words)
{
    unicode_append_visible(text, words, strlen(words));
}

void suggest_text_list(struct buffer *text, const char *prefix, const struct tally *tally)
{
    if (!tally->counts)
        return;
    json_object_object_foreach (tally->counts, words, count) {
        (void)count;
        buffer_printf(text, "%s", prefix);
        append_visible(text, words);
        buffer_printf(text, "\n");
    }
    if (tally->others > 0)
        buffer_printf(text, "%sand %" PRIu64 " more\n", prefix, tally->others);
}

static void append_value(struct buffer *text, json_object *value, int indent);

/* With an `indent` below 0, it is all on one line. `key` is NULL in a list. */
static void append_entry(struct buffer *text, size_t index, const char *key, json_object *value,
                         int indent)
{
    SCOPED_JSON json_object *name = key ? json_object_new_string(key) : NULL;

    if (indent < 0)
        buffer_printf(text, "%s", index > 0 ? ", " : "");
    else
        buffer_printf(text, "%s\n%*s", index > 0 ? "," : "", indent + INDENT, "");
    if (name) {
        append_visible(text, json_format(name, false, NULL));
        buffer_printf(text, ": ");
    }
    append_value(text, value, indent < 0 ? indent : indent + INDENT);
}

static void append_container(struct buffer *text, json_object *value, int indent)
{
    const bool is_list = json_object_is_type(value, json_type_array);
    size_t index = 0;

    buffer_printf(text, "%c", is_list ? '[' : '{');
    for (; is_list && index < json_length(value); index++)
        append_entry(text, index, NULL, json_object_array_get_idx(value, index), indent);
    if (!is_list) {
        json_object_object_foreach (value, key, member) {
            append_entry(text, index++, key, member, indent);
        }
    }
    if (indent >= 0 && index > 0)
        buffer_printf(text, "\n%*s", indent, "");
    buffer_printf(text, "%c", is_list ? ']' : '}');
}

/* A list or an object stays on one line if it fits there. */
static void append_value(struct buffer *text, json_object *value, int indent)
{
    const size_t start = text->size;

    if (!json_object_is_type(value, json_type_array) &&
        !json_object_is_type(value, json_type_object)) {
        append_visible(text, json_format(value, false, NULL));
        return;
    }
    append_container(text, value, -1);
    if (indent < 0 ||
        text->data + text->size - (char *)memrchr(text->data, '\n', start) <= LINE_WIDTH)
        return;
    text->size = start;
    append_container(text, value, indent);
}

void suggest_text_write(struct buffer *text, const char *task, const struct needs *needs,
                        json_object *document)
{
    buffer_printf(text, "// The narrowest policy that would have allowed the task ");
    append_visible(text, task);
    buffer_printf(text, "\n// It grants all that the task did, so read it before you use it.\n");
    if (needs->denials.total + needs->egress_denials.total > 0)
        buffer_printf(text, "//\n// Denied, and not granted here:\n");
    suggest_text_list(text, "//   ", &needs->denials);
    suggest_text_list(text, "//   ", &needs->egress_denials);
    if (needs->warnings.total > 0)
        buffer_printf(text, "//\n// Warnings:\n");
    suggest_text_list(text, "//   ", &needs->warnings);
    append_container(text, document, 0);
    buffer_printf(text, "\n");
}
