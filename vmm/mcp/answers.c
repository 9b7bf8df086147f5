/* The responses and notifications that the server writes. */
#include <stdarg.h>
#include <stdio.h>
#include <string.h>

#include "vmm/base/version.h"
#include "vmm/mcp/client.h"
#include "vmm/protocol/guest_text.h"

/* From this version on, an id that is not known is left out instead of being null. */
#define VERSION_WITHOUT_NULL_ID "2025-11-25"

static json_object *new_message(void)
{
    json_object *message = json_new_object();

    json_set_text(message, "jsonrpc", "2.0");
    return message;
}

static void respond(struct mcp_client *client, const struct sender *sender, const char *key,
                    json_object *value)
{
    json_object *message = new_message();

    if (sender->id || (client->version && strcmp(client->version, VERSION_WITHOUT_NULL_ID) < 0))
        json_set(message, "id", json_object_get(sender->id));
    json_set(message, key, value);
    if (sender->batch)
        json_append(sender->batch->answers, message);
    else
        client->send(client, message);
}

json_object *mcp_server_info(void)
{
    json_object *info = json_new_object();

    json_set_text(info, "name", "mayfly");
    json_set_text(info, "version", MAYFLY_VERSION);
    return info;
}

void mcp_client_notify(struct mcp_client *client, const char *method, json_object *params)
{
    json_object *message = new_message();

    json_set_text(message, "method", method);
    json_set(message, "params", params);
    client->send(client, message);
}

void mcp_client_answer(struct mcp_client *client, const struct sender *sender, json_object *result)
{
    if (sender->is_stateless) {
        json_set_text(result, "resultType", "complete");
        if (!json_get(result, "_meta", json_type_object))
            json_set(result, "_meta", json_new_object());
        json_set(json_get(result, "_meta", json_type_object), "io.modelcontextprotocol/serverInfo",
                 mcp_server_info());
    }
    respond(client, sender, "result", result);
}

void mcp_client_refuse(struct mcp_client *client, const struct sender *sender, enum rpc_code code,
                       json_object *data, const char *format, ...)
{
    json_object *error = json_new_object();
    char message[ERROR_MESSAGE_MAX];
    va_list args;

    va_start(args, format);
    vsnprintf(message, sizeof(message), format, args);
    va_end(args);
    json_set_int(error, "code", code);
    json_set_bytes(error, "message", message, strlen(message));
    json_object_object_del(error, "message_base64");
    if (data)
        json_set(error, "data", data);
    respond(client, sender, "error", error);
}

void mcp_client_release_batch(struct mcp_client *client, struct batch *batch)
{
    if (!batch || --batch->holders > 0)
        return;
    if (json_object_array_length(batch->answers) > 0)
        client->send(client, TAKE(batch->answers));
    json_release(&batch->answers);
    free(batch);
}
