/* Cuts a client's bytes into messages: one line of JSON each. */
#pragma once

#include "vmm/base/buffer.h"
#include "vmm/mcp/client.h"

/* Finds the "id" in a message that may never parse, so that the error can name the request. */
struct id_finder {
    size_t depth;
    bool in_string;
    bool escaped;
    char member[MCP_ID_MAX + 8]; /* the top-level member under way, without spaces around it */
    size_t size;
    char found[MCP_ID_MAX + 8];
};

/* All zeros is an empty one. */
struct mcp_line {
    struct buffer text;
    bool too_long; /* then `text` is empty */
    bool ended;
    struct id_finder finder;
};

/* Takes bytes up to the first newline, which sets `ended`. Returns how many it took. */
size_t mcp_line_add(struct mcp_line *line, const char *data, size_t size);
/* The "id" of a line that could not be parsed, for the caller to release; or NULL. */
json_object *mcp_line_id(const struct mcp_line *line);
void mcp_line_clear(struct mcp_line *line);
