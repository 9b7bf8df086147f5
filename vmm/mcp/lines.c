#include "vmm/mcp/lines.h"

#include <string.h>

#include "vmm/base/document.h"

#define ID_KEY "\"id\":"

static void end_member(struct id_finder *finder)
{
    if (finder->size < sizeof(finder->member)) {
        finder->member[finder->size] = '\0';
        if (!strncmp(finder->member, ID_KEY, strlen(ID_KEY)))
            memcpy(finder->found, finder->member, finder->size + 1);
    }
    finder->size = 0;
}

static void scan_byte(struct id_finder *finder, char c)
{
    if (finder->in_string) {
        finder->in_string = finder->escaped || c != '"';
        finder->escaped = !finder->escaped && c == '\\';
    } else if (c == '"') {
        finder->in_string = true;
    } else if (c == '{' || c == '[') {
        if (finder->depth++ == 0)
            return;
    } else if (c == '}' || c == ']' || c == ',') {
        if (finder->depth == 1)
            end_member(finder);
        finder->depth -= c != ',' && finder->depth > 0;
        return;
    } else if (c == ' ' || c == '\t' || c == '\r') {
        return;
    }
    if (finder->depth > 0 && finder->size < sizeof(finder->member))
        finder->member[finder->size++] = c;
}

size_t mcp_line_add(struct mcp_line *line, const char *data, size_t size)
{
    const char *newline = memchr(data, '\n', size);
    const size_t length = newline ? (size_t)(newline - data) : size;

    for (size_t i = 0; i < length; i++)
        scan_byte(&line->finder, data[i]);
    line->too_long |= line->text.size + length > MCP_MESSAGE_MAX;
    if (line->too_long)
        buffer_free(&line->text);
    else
        buffer_append(&line->text, data, length);
    line->ended = newline != NULL;
    return length + line->ended;
}

json_object *mcp_line_id(const struct mcp_line *line)
{
    const char *text = line->finder.found + strlen(ID_KEY);
    SCOPED_JSON json_object *id = NULL;
    struct error ignored;

    if (!*line->finder.found || document_parse_utf8(text, strlen(text), &id, &ignored) < 0)
        return NULL;
    return mcp_is_id(id) ? TAKE(id) : NULL;
}

void mcp_line_clear(struct mcp_line *line)
{
    buffer_free(&line->text);
    *line = (struct mcp_line){0};
}
