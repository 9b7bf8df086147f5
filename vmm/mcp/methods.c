/* Handles the client's requests and notifications. */
#include <string.h>

#include "vmm/base/json_list.h"
#include "vmm/base/memory.h"
#include "vmm/mcp/client.h"
#include "vmm/mcp/content.h"
#include "vmm/mcp/listing.h"

#define META_CAPABILITIES "io.modelcontextprotocol/clientCapabilities"
#define VERSION_WITH_BATCHES "2025-03-26"
#define TOOL_NAME_MAX 128

/* All but the first are agreed by "initialize". */
static const char *const versions[] = {MCP_VERSION_STATELESS, "2025-11-25", "2025-06-18",
                                       VERSION_WITH_BATCHES,  "2024-11-05", NULL};

struct request {
    struct mcp_client *client;
    struct sender sender;
    json_object *params; /* NULL if there are none */
};

#define refuse(request, code, ...)                                                                 \
    mcp_client_refuse((request)->client, &(request)->sender, code, NULL, __VA_ARGS__)

bool mcp_is_id(json_object *value)
{
    return (json_object_is_type(value, json_type_int) || json_text(value)) &&
           strlen(json_object_get_string(value)) <= MCP_ID_MAX;
}

const char *mcp_handshake_version(const char *version)
{
    const char *const *known = versions + 1;

    while (*known && strcmp(*known, version) != 0)
        known++;
    return *known;
}

void mcp_client_refuse_version(struct mcp_client *client, const struct sender *sender,
                               const char *version)
{
    json_object *data = json_new_object();

    json_set(data, "supported", json_new_text_array(versions));
    json_set_text(data, "requested", version);
    mcp_client_refuse(client, sender, RPC_UNSUPPORTED_VERSION, data,
                      "Unsupported protocol version: without \"initialize\", a request can name "
                      "only " MCP_VERSION_STATELESS);
}

static json_object *new_capabilities_result(void)
{
    json_object *result = json_new_object();
    json_object *capabilities = json_new_object();

    json_set(capabilities, "tools", json_new_object());
    json_set(result, "capabilities", capabilities);
    json_set_text(result, "instructions",
                  "These tools run in virtual machines, under the operator's policy. A denial "
                  "names its rule, and repeating the call does not change it.");
    return result;
}

/* The list must not be cached: another server's policy, or this one's after a restart, may
 * differ. */
static void answer_cacheable(struct request *request, json_object *result)
{
    if (request->sender.is_stateless) {
        json_set_int(result, "ttlMs", 0);
        json_set_text(result, "cacheScope", "private");
    }
    mcp_client_answer(request->client, &request->sender, result);
}

static void initialize(struct request *request)
{
    const char *wanted = json_get_text(request->params, "protocolVersion");
    struct mcp_client *client = request->client;

    if (client->version || !wanted) {
        refuse(request, client->version ? RPC_INVALID_REQUEST : RPC_INVALID_PARAMS, "%s",
               client->version ? "this connection has been initialized already"
                               : "initialize needs a \"protocolVersion\"");
        return;
    }
    client->version = mcp_handshake_version(wanted) ?: versions[1];
    json_object *result = new_capabilities_result();
    json_set_text(result, "protocolVersion", client->version);
    json_set(result, "serverInfo", mcp_server_info());
    mcp_client_answer(client, &request->sender, result);
}

static void discover(struct request *request)
{
    json_object *result = new_capabilities_result();

    json_set(result, "supportedVersions", json_new_text_array(versions));
    answer_cacheable(request, result);
}

static void ping(struct request *request)
{
    mcp_client_answer(request->client, &request->sender, json_new_object());
}

static void list_tools(struct request *request)
{
    if (json_object_object_get(request->params, "cursor")) {
        refuse(request, RPC_INVALID_PARAMS, "the list has one page, so no cursor is valid");
        return;
    }
    json_object *result = json_new_object();
    json_set(result, "tools", mcp_listing(request->client->settings));
    answer_cacheable(request, result);
}

static int queue_call(struct request *request, const char *name, struct error *err)
{
    json_object *meta = json_get(request->params, "_meta", json_type_object);
    json_object *token = json_object_object_get(meta, "progressToken");
    struct pending **end = &request->client->calls;

    for (size_t count = 1; *end; end = &(*end)->next) {
        if (count++ == MCP_CALLS_MAX)
            return fail(err, ERROR_BUSY, "%d calls are under way: wait for some to end",
                        MCP_CALLS_MAX);
    }
    SCOPED_FREE struct pending *pending = memory_new(1, sizeof(*pending));
    /* json-c's reference counts are not atomic, so the call's thread must be the only holder. */
    json_object *arguments = json_object_get(json_object_object_get(request->params, "arguments"));
    json_object_object_del(request->params, "arguments");
    if (mcp_call_init(&pending->call, request->client->settings, request->client->changed, name,
                      arguments ? arguments : json_new_object(), err) < 0) {
        mcp_call_free(&pending->call);
        return -1;
    }
    pending->sender = request->sender;
    json_object_get(pending->sender.id);
    if (pending->sender.batch)
        pending->sender.batch->holders++;
    /* The tools after the shell are quick. Over HTTP, progress would also make their answers
     * events, and the Python client takes no event as large as a picture. */
    if (mcp_is_id(token) && pending->call.target.kind <= MCP_SHELL)
        pending->progress_token = json_object_get(token);
    *end = TAKE(pending);
    return 0;
}

static void call_tool(struct request *request)
{
    const char *name = json_get_text(request->params, "name");
    json_object *arguments = json_object_object_get(request->params, "arguments");
    struct error err;

    if (!name || !*name || strlen(name) > TOOL_NAME_MAX)
        refuse(request, RPC_INVALID_PARAMS, "tools/call needs the \"name\" of a tool");
    else if (arguments && !json_object_is_type(arguments, json_type_object))
        refuse(request, RPC_INVALID_PARAMS, "\"arguments\" must be an object");
    else if (queue_call(request, name, &err) < 0)
        mcp_client_answer(request->client, &request->sender, mcp_outcome_of_error(&err));
}

static const struct method {
    const char *name;
    void (*serve)(struct request *request);
    bool before_handshake;
    bool after_handshake;
    bool stateless;
} methods[] = {
    {"initialize", initialize, true, true, false},
    {"ping", ping, true, true, false},
    {"server/discover", discover, false, false, true},
    {"tools/list", list_tools, false, true, true},
    {"tools/call", call_tool, false, true, true},
    {0},
};

/* Checks a protocol version named in _meta. If it is not valid, refuses and returns false. */
static bool read_version(struct request *request)
{
    json_object *meta = json_get(request->params, "_meta", json_type_object);
    const char *version = json_get_text(meta, MCP_META_VERSION);

    request->sender.is_stateless = version != NULL;
    if (!version && json_object_object_get(meta, MCP_META_VERSION)) {
        refuse(request, RPC_INVALID_PARAMS, "the version in _meta must be a string with no NUL");
        return false;
    }
    if (version && strcmp(version, versions[0]) != 0) {
        mcp_client_refuse_version(request->client, &request->sender, version);
        return false;
    }
    if (version && !json_get(meta, META_CAPABILITIES, json_type_object)) {
        refuse(request, RPC_INVALID_PARAMS, "_meta lacks \"" META_CAPABILITIES "\"");
        return false;
    }
    return true;
}

static void serve(struct request *request, const char *name)
{
    const struct method *method = methods;

    if (!read_version(request))
        return;
    while (method->name && strcmp(method->name, name) != 0)
        method++;
    if (request->sender.is_stateless ? method->stateless
        : request->client->version   ? method->after_handshake
                                     : method->before_handshake)
        method->serve(request);
    else if (method->name && !request->sender.is_stateless)
        refuse(request, RPC_INVALID_PARAMS, "%s needs %s\"" MCP_META_VERSION "\" in _meta", name,
               method->after_handshake ? "\"initialize\" first, or " : "");
    else
        refuse(request, RPC_METHOD_NOT_FOUND, "there is no method '%.100s'", name);
}

/* A call that has ended meanwhile is not found, which is no error. */
static void handle_notification(struct request *request, const char *method)
{
    json_object *id = json_object_object_get(request->params, "requestId");
    struct mcp_client *client = request->client;
    struct pending *pending = mcp_client_find(client, id);

    if (strcmp(method, "notifications/cancelled") != 0 || !mcp_is_id(id))
        return;
    if (pending)
        mcp_client_cancel(client, pending);
    else if (client->cancel_elsewhere)
        client->cancel_elsewhere(client, id);
}

static void receive_message(struct mcp_client *client, json_object *message, struct batch *batch)
{
    const char *protocol = json_get_text(message, "jsonrpc");
    const char *method = json_get_text(message, "method");
    json_object *id = NULL;
    const bool has_id = json_object_object_get_ex(message, "id", &id);
    struct request request = {client,
                              {mcp_is_id(id) ? id : NULL, .batch = batch},
                              json_get(message, "params", json_type_object)};

    /* Ignore responses: this server sends no requests, and answering a response could loop for
     * ever. */
    if (!method && (json_object_object_get_ex(message, "result", NULL) ||
                    json_object_object_get_ex(message, "error", NULL)))
        return;
    if (!method || !protocol || strcmp(protocol, "2.0") != 0)
        refuse(&request, RPC_INVALID_REQUEST,
               "a message is an object with \"jsonrpc\": \"2.0\" and a \"method\"");
    else if (!has_id)
        handle_notification(&request, method);
    else if (!request.sender.id)
        refuse(&request, RPC_INVALID_REQUEST, "an id is an integer, or a string of up to %d bytes",
               MCP_ID_MAX);
    else if (mcp_client_find(client, id))
        refuse(&request, RPC_INVALID_REQUEST, "a call with this id is under way");
    else if (!request.params && json_object_object_get(message, "params"))
        refuse(&request, RPC_INVALID_PARAMS, "\"params\" must be an object");
    else
        serve(&request, method);
}

static void receive_batch(struct mcp_client *client, json_object *messages)
{
    const size_t count = json_object_array_length(messages);

    if (!client->version || strcmp(client->version, VERSION_WITH_BATCHES) != 0 || count == 0 ||
        count > MCP_CALLS_MAX) {
        mcp_client_refuse(client, &(struct sender){0}, RPC_INVALID_REQUEST, NULL,
                          "only version " VERSION_WITH_BATCHES " has batches, of 1 to %d messages",
                          MCP_CALLS_MAX);
        return;
    }
    struct batch *batch = memory_new(1, sizeof(*batch));
    *batch = (struct batch){json_new_array(), .holders = 1};
    for (size_t i = 0; i < count; i++)
        receive_message(client, json_object_array_get_idx(messages, i), batch);
    mcp_client_release_batch(client, batch);
}

void mcp_client_receive(struct mcp_client *client, json_object *message)
{
    if (json_object_is_type(message, json_type_array))
        receive_batch(client, message);
    else
        receive_message(client, message, NULL);
}
