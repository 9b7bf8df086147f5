/* E2B's API: its routes, and the form of its errors. docs/e2b.md says what is supported. */
#include <string.h>

#include "vmm/server/api/e2b/access.h"
#include "vmm/server/api/e2b/refusal.h"
#include "vmm/server/api/e2b/routes.h"
#include "vmm/server/api/e2b/rpc.h"
#include "vmm/server/api/e2b/templates/queue.h"
#include "vmm/server/api/e2b/templates/routes.h"
#include "vmm/server/api/e2b/volumes.h"
#include "vmm/server/api/e2b/watchers.h"

/* The largest body of a control-plane request. A sandbox keeps the body that created it. */
#define CONTROL_BODY_MAX (1 * MIB)

/* The supervisor is asked, since the folder of a sandbox that is ending still says that it runs. */
static int check_health(struct http_call *call, struct error *err)
{
    SCOPED_SESSION struct session session = SESSION_NONE;

    if (access_by_token(call, ENVD_PORT, &session, err) < 0 ||
        client_do(ACCESS_CLIENT(&session, call->x), "info", NULL, err) < 0)
        return -1;
    exchange_reply(call->x, 204, NULL, NULL, 0);
    return 0;
}

/* This route is not E2B's. A signed URL names no sandbox, so a cluster's proxy asks each node about
 * it. */
static int check_signature(struct http_call *call, struct error *err)
{
    SCOPED_SESSION struct session reader = SESSION_NONE;
    SCOPED_SESSION struct session writer = SESSION_NONE;

    if (access_to_file(call, "read", &reader, err) < 0 &&
        access_to_file(call, "write", &writer, err) < 0)
        return err->code == ERROR_OVERLOADED
                   ? -1
                   : fail(err, ERROR_NOT_FOUND, "no sandbox of this server has signed that");
    exchange_reply(call->x, 204, NULL, NULL, 0);
    return 0;
}

static int refuse_unsupported(struct http_call *call, struct error *err)
{
    return fail(err, ERROR_NOT_SUPPORTED,
                "mayfly does not support this part of E2B's API: %s %.200s",
                exchange_method(call->x), exchange_path(call->x));
}

static void refuse(struct exchange *x, unsigned status, const struct error *err)
{
    const struct refusal refusal = refusal_of(status, err);
    const char *path = exchange_path(x);

    if (!strncmp(path, "/process.", strlen("/process.")) ||
        !strncmp(path, "/filesystem.", strlen("/filesystem."))) {
        rpc_refuse(x, status, err);
        return;
    }
    exchange_reply_json(x, refusal.status, refusal_json(refusal));
}

/* The data plane's handlers set their own limits on the body, once they know the caller. */
static const struct route routes[] = {
    {"POST", "/process.Process/{method}", processes_serve, .open = true},
    {"POST", "/filesystem.Filesystem/{method}", filesystem_serve, .open = true},
    {"GET", "/files", transfer_download, .open = true},
    {"POST", "/files", transfer_upload, .open = true},
    {"GET", "/files/signer", check_signature, .open = true, .urgent = true},
    {"GET", "/health", check_health, .open = true},
    {"POST", "/execute", contexts_execute, .open = true},
    {"POST", "/contexts", contexts_create, .open = true},
    {"GET", "/contexts", contexts_list, .open = true},
    {"POST", "/contexts/{id}/restart", contexts_restart, .open = true},
    {"DELETE", "/contexts/{id}", contexts_remove, .open = true},

    {"POST", "/sandboxes", lifecycle_create, .body_max = CONTROL_BODY_MAX},
    {"POST", "/v2/sandboxes", lifecycle_create, .body_max = CONTROL_BODY_MAX},
    {"GET", "/sandboxes", listing_running, .body_max = 0},
    {"GET", "/v2/sandboxes", listing_sandboxes, .body_max = 0},
    {"GET", "/sandboxes/{id}", lifecycle_describe, .body_max = 0},
    {"DELETE", "/sandboxes/{id}", lifecycle_kill, .body_max = 0},
    {"POST", "/sandboxes/{id}/connect", lifecycle_connect, .body_max = CONTROL_BODY_MAX},
    {"POST", "/v2/sandboxes/{id}/connect", lifecycle_connect, .body_max = CONTROL_BODY_MAX},
    {"POST", "/sandboxes/{id}/timeout", lifecycle_set_timeout, .body_max = CONTROL_BODY_MAX},
    {"PUT", "/sandboxes/{id}/network", lifecycle_update_network, .body_max = CONTROL_BODY_MAX},
    {"GET", "/sandboxes/{id}/metrics", lifecycle_metrics, .body_max = 0},
    {"POST", "/sandboxes/{id}/pause", copies_pause, .body_max = CONTROL_BODY_MAX},
    {"POST", "/sandboxes/{id}/resume", lifecycle_connect, .body_max = CONTROL_BODY_MAX},
    {"POST", "/sandboxes/{id}/fork", copies_fork, .body_max = CONTROL_BODY_MAX},
    {"POST", "/sandboxes/{id}/snapshots", copies_keep_snapshot, .body_max = CONTROL_BODY_MAX},
    {"POST", "/volumes", volumes_route_create, .body_max = CONTROL_BODY_MAX},
    {"GET", "/volumes", volumes_route_list, .body_max = 0},
    {"GET", "/volumes/{id}", volumes_route_describe, .body_max = 0},
    {"DELETE", "/volumes/{id}", volumes_route_remove, .body_max = 0},
    {NULL, "/volumecontent/{id}/{noun}", volume_content_serve, .open = true},
    {"GET", "/snapshots", listing_snapshots, .body_max = 0},

    {"POST", "/v3/templates", builds_request, .body_max = CONTROL_BODY_MAX},
    {"POST", "/v2/templates/{id}/builds/{build}", builds_start, .body_max = CONTROL_BODY_MAX},
    {"GET", "/templates/aliases/{name...}", templates_find_alias, .body_max = 0},
    {"GET", "/templates/{id}/builds/{build}/status", builds_status, .body_max = 0},
    {"DELETE", "/templates/{id}/builds/{build}", builds_cancel, .body_max = 0},
    {"GET", "/templates/{id}/files/{hash}", uploads_route_link, .body_max = 0},
    {"PUT", "/templates/{id}/files/{hash}", uploads_route_receive, .open = true},
    {"POST", "/templates/tags", tags_assign, .body_max = CONTROL_BODY_MAX},
    {"DELETE", "/templates/tags", tags_remove, .body_max = CONTROL_BODY_MAX},
    {"GET", "/templates/{id}/tags", tags_list, .body_max = 0},
    {"GET", "/templates/{id}/builds", templates_list_builds, .body_max = 0},
    {"GET", "/templates", templates_list, .body_max = 0},
    {"GET", "/v2/templates", templates_list, .body_max = 0},
    {"GET", "/templates/{id}", templates_describe, .body_max = 0},
    {"GET", "/v2/templates/{id}", templates_describe, .body_max = 0},
    {"DELETE", "/templates/{name...}", templates_remove, .body_max = 0},

    /* The SDKs take a 404 to mean that the thing has gone already. */
    {NULL, "/sandboxes/{id}/{rest...}", refuse_unsupported, .body_max = 0},
    {NULL, "/v2/sandboxes/{id}/{rest...}", refuse_unsupported, .body_max = 0},
    {NULL, "/secrets", refuse_unsupported, .body_max = 0},
    {NULL, "/secrets/{rest...}", refuse_unsupported, .body_max = 0},
    {NULL, "/templates", refuse_unsupported, .body_max = 0},
    {NULL, "/templates/{rest...}", refuse_unsupported, .body_max = 0},
    {NULL, "/v2/templates/{rest...}", refuse_unsupported, .body_max = 0},
    {0},
};

static void tick(void)
{
    watchers_sweep();
    queue_tick();
}

const struct front front_e2b = {
    .routes = routes, .refuse = refuse, .tick = tick, .busy = queue_busy, .stop = queue_stop};
