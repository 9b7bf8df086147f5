/*
 * The core of mayfly's Model Context Protocol server, which both transports use. See docs/mcp.md.
 *
 * A transport passes in the client's messages, and sends on what comes back. It calls
 * mcp_client_update() after each message, whenever `changed` is readable, and at the deadline that
 * the last update returned. Only one thread may use a client.
 */
#pragma once

#include "vmm/mcp/call.h"

#define MCP_CALLS_MAX 64 /* under way or waiting for their turn */
#define MCP_ID_MAX 256   /* bytes of a request's id or progress token */
/* A tool's largest input, and room for what surrounds it. */
#define MCP_MESSAGE_MAX (17 * MIB)
/* Clients give up on a silent call, commonly after a minute. */
#define MCP_PROGRESS_INTERVAL (5 * SECOND)

/* This version has no handshake: each request names it. */
#define MCP_VERSION_STATELESS "2026-07-28"
#define MCP_META_VERSION "io.modelcontextprotocol/protocolVersion"

/* JSON-RPC 2.0, section 5.1, and MCP's own. */
enum rpc_code {
    RPC_PARSE_ERROR = -32700,
    RPC_INVALID_REQUEST = -32600,
    RPC_METHOD_NOT_FOUND = -32601,
    RPC_INVALID_PARAMS = -32602,
    RPC_INTERNAL_ERROR = -32603,
    RPC_HEADER_MISMATCH = -32020,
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
    bool cancelled; /* it gets no answer */

    json_object *progress_token;
    int64_t progress;
    enum mcp_stage reported_stage;
    int64_t next_report_at;
    struct pending *next;
};

struct mcp_client {
    /* The transport sets these. */
    const struct mcp_settings *settings;
    void (*send)(struct mcp_client *client, json_object *message); /* takes it */
    /* May be NULL. Gets the id of a call to cancel that is not among `calls`. */
    void (*cancel_elsewhere)(struct mcp_client *client, json_object *id);
    bool answers_cancelled; /* the transport cannot leave a request without an answer */
    int changed;            /* a non-blocking eventfd, borrowed */

    const char *version;   /* agreed by "initialize"; otherwise NULL */
    struct pending *calls; /* oldest first */
};

/* methods.c */

/* Acts on one message, or one batch of them. */
void mcp_client_receive(struct mcp_client *client, json_object *message);
/* Whether a value can be an id or a progress token: an integer, or a string of bounded size. */
bool mcp_is_id(json_object *value);
/* The constant that equals `version`, if "initialize" can agree on that one; otherwise NULL. */
const char *mcp_handshake_version(const char *version);
void mcp_client_refuse_version(struct mcp_client *client, const struct sender *sender,
                               const char *version);

/* client.c */

/* Answers the calls that have ended. Unless the client `is_behind` with its reading, also starts
 * queued calls and reports progress. Returns when the next report is due. */
int64_t mcp_client_update(struct mcp_client *client, bool is_behind);
/* The call with that id, unless it has been cancelled; otherwise NULL. */
struct pending *mcp_client_find(const struct mcp_client *client, json_object *id);
/* Cancels a call at the client's wish. */
void mcp_client_cancel(struct mcp_client *client, struct pending *pending);

/* answers.c. Each takes the JSON that it is given, but not the sender's. */

json_object *mcp_server_info(void);
void mcp_client_notify(struct mcp_client *client, const char *method, json_object *params);
void mcp_client_answer(struct mcp_client *client, const struct sender *sender, json_object *result);
void mcp_client_refuse(struct mcp_client *client, const struct sender *sender, enum rpc_code code,
                       json_object *data, const char *format, ...) PRINTF_LIKE(5, 6);
/* Releasing the last reference sends the answers. `batch` may be NULL. */
void mcp_client_release_batch(struct mcp_client *client, struct batch *batch);
