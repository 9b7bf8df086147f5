#include "vmm/mcp/collected.h"

#include <string.h>

#include "vmm/base/memory.h"
#include "vmm/base/unicode.h"
#include "vmm/mcp/catalog.h"

static int begin(struct tree_sink *sink, const struct tree_entry *entry, struct error *err)
{
    struct mcp_collected *collected = CONTAINER_OF(sink, struct mcp_collected, sink);

    (void)entry;
    (void)err;
    buffer_free(&collected->current);
    collected->current_fits = true;
    return 0;
}

static int add(struct tree_sink *sink, const void *data, uint64_t size, struct error *err)
{
    struct mcp_collected *collected = CONTAINER_OF(sink, struct mcp_collected, sink);

    collected->current_fits &=
        size <= MCP_COLLECTED_MAX - collected->size - collected->current.size;
    if (!collected->current_fits)
        return 0;
    if (collected->budget && collected->budget->hold(collected->budget, size, err) < 0)
        return -1;
    SCOPED_FREE char *hole = data ? NULL : memory_new(size, 1);
    buffer_append(&collected->current, data ?: hole, size);
    return 0;
}

static int end(struct tree_sink *sink, const struct tree_entry *entry, struct error *err)
{
    struct mcp_collected *collected = CONTAINER_OF(sink, struct mcp_collected, sink);
    const struct buffer *current = &collected->current;

    if (entry->kind != ENTRY_FILE || entry->unwanted)
        return TREE_LEFT_OUT;
    if (json_length(collected->contents) == MCP_FILES_MAX)
        return fail(err, ERROR_TOO_LARGE, "an answer holds at most %d files: make an archive",
                    MCP_FILES_MAX);
    json_append(collected->contents,
                collected->current_fits
                    ? json_object_new_string_len(current->data ?: "", (int)current->size)
                    : NULL);
    collected->size += collected->current_fits ? current->size : 0;
    return 0;
}

void mcp_collected_init(struct mcp_collected *collected, struct output_budget *budget)
{
    *collected = (struct mcp_collected){{begin, add, end}, budget, .contents = json_new_array()};
}

void mcp_collected_free(struct mcp_collected *collected)
{
    json_release(&collected->contents);
    buffer_free(&collected->current);
}

static bool is_text(const char *data, size_t size)
{
    uint32_t point;

    for (size_t at = 0, length; at < size; at += length) {
        length = unicode_decode(data + at, size - at, &point);
        if (length == 0 || point == 0)
            return false;
    }
    return true;
}

void mcp_collected_show(const struct mcp_collected *collected, json_object *files, bool as_data,
                        json_object *outcome)
{
    const size_t count = MIN(json_length(collected->contents), json_length(files));
    size_t text_left = MCP_TEXT_DEFAULT;
    struct error err;

    for (size_t i = 0; i < count; i++) {
        json_object *file = json_object_array_get_idx(files, json_length(files) - count + i);
        json_object *content = json_object_array_get_idx(collected->contents, i);
        const char *path = json_get_text(file, "path");
        const char *data = json_object_get_string(content);
        const size_t size = (size_t)json_object_get_string_len(content);
        SCOPED_FREE char *label = text_format("%s:\n", path);

        if (!content) {
            error_set(&err, ERROR_TOO_LARGE, "left out, since an answer holds at most %s of files",
                      units_format_size(MCP_COLLECTED_MAX).text);
            mcp_add_text(outcome, label, err.message, strlen(err.message));
        } else if (!as_data && mcp_picture_type(data, size)) {
            if (mcp_add_picture(outcome, data, size, &err) < 0)
                mcp_add_text(outcome, label, err.message, strlen(err.message));
        } else if (!as_data && size <= text_left && is_text(data, size)) {
            mcp_add_text(outcome, label, data, size);
            text_left -= size;
        } else {
            mcp_add_resource(outcome, path, data, size);
        }
    }
}
