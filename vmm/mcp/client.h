/* One client's side of the conversation. Private to this folder, and to the server's thread. */
#pragma once

#include "vmm/mcp/call.h"
#include "vmm/mcp/lines.h"
#include "vmm/mcp/server.h"

/* JSON-RPC 2.0, section 5.1, and MCP's own. */
enum rpc_code {
    RPC_PARSE_ERROR = -32700,
    RPC_INVALID_REQUEST = -32600,
    RPC_METHOD_NOT_FOUND = -32601,
    RPC_INVALID_PARAMS = -32602,
    RPC_UNSUPPORTED_VERSION = -32022,
};

/* Requests that came in one array, and are answered in one. */
struct batch {
    json_object *answers;
    size_t holders;
};

/* Where a request's answer goes. */
struct sender {
    json_object *id; /* NULL if it is not known */
    struct batch *batch;
    bool is_stateless; /* the request named its own version, instead of using the handshake's */
};

struct pending {
    struct mcp_call call;
    struct sender sender;
    bool cancelled;
    bool is_unknown; /* no such tool; the policy still gets the call, so that it is audited */

    json_object *progress_token;
    int64_t progress;
    enum mcp_stage reported_stage;
    int64_t next_report_at;
    struct pending *next;
};

struct mcp_client {
    const struct mcp_settings *settings;
    json_object *catalog;
    const char *version;   /* agreed by "initialize"; otherwise NULL */
    struct pending *calls; /* oldest first */
    struct output_stream out;
    struct error failure; /* has a code once the output has failed */
};

/* methods.c: acts on one line from the client. */
void client_receive(struct mcp_client *client, const struct mcp_line *line);

/* answers.c. Each takes the JSON that it is given, but not the sender's. */
json_object *client_server_info(void);
void client_notify(struct mcp_client *client, const char *method, json_object *params);
void client_answer(struct mcp_client *client, const struct sender *sender, json_object *result);
void client_refuse(struct mcp_client *client, const struct sender *sender, enum rpc_code code,
                   json_object *data, const char *format, ...) PRINTF_LIKE(5, 6);
/* Releasing the last reference sends the answers. `batch` may be NULL. */
void client_release_batch(struct mcp_client *client, struct batch *batch);
