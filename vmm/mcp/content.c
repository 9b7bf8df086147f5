#include "vmm/mcp/content.h"

#include <arpa/inet.h>
#include <ctype.h>
#include <string.h>

#include "vmm/base/base64.h"
#include "vmm/base/unicode.h"
#include "vmm/base/units.h"

/* Claude refuses a whole conversation that has a picture with a longer side. */
#define PICTURE_SIDE_MAX 8000
#define PNG_SIDES_AT 16

json_object *mcp_new_outcome(bool is_error)
{
    json_object *outcome = json_new_object();

    json_set(outcome, "content", json_new_array());
    json_set_flag(outcome, "isError", is_error);
    return outcome;
}

json_object *mcp_outcome_of_error(const struct error *err)
{
    json_object *outcome = mcp_new_outcome(true);

    mcp_add_text(outcome, "", err->message, strlen(err->message));
    return outcome;
}

static json_object *add_block(json_object *outcome, const char *type)
{
    json_object *block = json_new_object();

    json_set_text(block, "type", type);
    json_append(json_get(outcome, "content", json_type_array), block);
    return block;
}

void mcp_add_text(json_object *outcome, const char *label, const char *text, size_t size)
{
    SCOPED_BUFFER struct buffer whole = {0};

    buffer_printf(&whole, "%s", label);
    unicode_append_valid(&whole, text, size);
    json_set(add_block(outcome, "text"), "text",
             json_object_new_string_len(whole.data, (int)whole.size));
}

void mcp_add_json(json_object *outcome, const char *label, json_object *value)
{
    size_t size;
    const char *text = json_format(value, false, &size);

    mcp_add_text(outcome, label, text, size);
}

static bool has_at(const char *data, size_t size, size_t at, const char *signature)
{
    return size >= at + strlen(signature) && !memcmp(data + at, signature, strlen(signature));
}

const char *mcp_picture_type(const char *data, size_t size)
{
    if (has_at(data, size, 0, "\x89PNG\r\n\x1a\n"))
        return "image/png";
    if (has_at(data, size, 0, "\xff\xd8\xff"))
        return "image/jpeg";
    if (has_at(data, size, 0, "GIF87a") || has_at(data, size, 0, "GIF89a"))
        return "image/gif";
    return has_at(data, size, 0, "RIFF") && has_at(data, size, 8, "WEBP") ? "image/webp" : NULL;
}

static void set_base64(json_object *object, const char *key, const char *data, size_t size)
{
    SCOPED_BUFFER struct buffer text = {0};

    base64_append(&text, data, size);
    json_set_text(object, key, text.data ?: "");
}

int mcp_add_picture(json_object *outcome, const char *data, size_t size, struct error *err)
{
    const char *type = mcp_picture_type(data, size);
    uint32_t sides[2] = {0};

    if (size > MCP_PICTURE_MAX)
        return fail(err, ERROR_TOO_LARGE, "the picture is over %s: scale it down first",
                    units_format_size(MCP_PICTURE_MAX).text);
    /* A screenshot of a whole page is the usual case. */
    if (!strcmp(type, "image/png") && size >= PNG_SIDES_AT + sizeof(sides))
        memcpy(sides, data + PNG_SIDES_AT, sizeof(sides));
    if (MAX(ntohl(sides[0]), ntohl(sides[1])) > PICTURE_SIDE_MAX)
        return fail(err, ERROR_TOO_LARGE,
                    "the picture has a side of over %d pixels: scale it down or crop it first",
                    PICTURE_SIDE_MAX);
    json_object *block = add_block(outcome, "image");
    json_set_text(block, "mimeType", type);
    set_base64(block, "data", data, size);
    return 0;
}

void mcp_add_resource(json_object *outcome, const char *path, const char *data, size_t size)
{
    SCOPED_BUFFER struct buffer uri = {0};
    json_object *resource = json_new_object();

    buffer_printf(&uri, "mayfly:///");
    for (const char *at = path + strspn(path, "/"); *at; at++) {
        const unsigned char byte = (unsigned char)*at;
        buffer_printf(&uri, isalnum(byte) || strchr("/.-_", byte) ? "%c" : "%%%02X", byte);
    }
    json_set_text(resource, "uri", uri.data);
    json_set_text(resource, "mimeType", mcp_picture_type(data, size) ?: "application/octet-stream");
    set_base64(resource, "blob", data, size);
    json_set(add_block(outcome, "resource"), "resource", resource);
}
