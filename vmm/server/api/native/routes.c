#include "vmm/server/api/native/routes.h"

#include <string.h>

#include "vmm/base/json_list.h"
#include "vmm/base/paths.h"
#include "vmm/server/api/native/run.h"
#include "vmm/server/api/native/webhook.h"
#include "vmm/server/audit_logs.h"
#include "vmm/server/capacity.h"
#include "vmm/server/metrics.h"
#include "vmm/server/metrics_page.h"

#define SMALL_BODY (16 * KIB)
#define OPENAPI_SIZE_MAX (1 * MIB)

static int route_health(struct http_call *call, struct error *err)
{
    if (capacity_usage().draining)
        return fail(err, ERROR_DRAINING, "the server is shutting down");
    if (audit_logs_check(err) < 0) {
        front_set_status_headers(call->x, 503);
        front_native.refuse(call->x, 503, err);
        return 0;
    }
    json_object *health = json_new_object();
    json_set_flag(health, "ok", true);
    json_set_text(health, "status", "ok");
    exchange_reply_json(call->x, 200, health);
    return 0;
}

static int route_metrics(struct http_call *call, struct error *err)
{
    SCOPED_BUFFER struct buffer page = {0};

    (void)err;
    metrics_print_gauge(&page, "mayfly_runs_stored", "Runs that can be looked up.", runs_stored());
    metrics_page_print(&page, call->tenant);
    exchange_reply(call->x, 200, "text/plain; version=0.0.4; charset=utf-8", page.data, page.size);
    return 0;
}

static int route_openapi(struct http_call *call, struct error *err)
{
    SCOPED_BUFFER struct buffer text = {0};
    char path[PATH_MAX];

    if (paths_shipped("openapi.json", path, err) < 0 ||
        buffer_read_file(&text, path, OPENAPI_SIZE_MAX, err) < 0)
        return -1;
    exchange_reply(call->x, 200, "application/json", text.data, text.size);
    return 0;
}

static json_object *copy_schema(const struct schema *schema)
{
    return schema ? json_copy(schema_source(schema)) : NULL;
}

static int route_list_tools(struct http_call *call, struct error *err)
{
    json_object *answer = json_new_object();
    json_object *tools = json_new_array();

    (void)err;
    for (const struct tool *tool = call->tenant->policy->tools; tool; tool = tool->next) {
        json_object *entry = json_new_object();
        json_set_text(entry, "name", tool->name);
        json_set_text(entry, "description", tool->description);
        json_set(entry, "input_schema", copy_schema(tool->input_schema));
        json_set(entry, "output_schema", copy_schema(tool->output_schema));
        json_set(entry, "accepts", json_new_text_array(tool->accepts.items));
        json_set(entry, "requires", json_new_text_array(tool->required.items));
        json_set(entry, "returns", json_new_text_array(tool->returns.items));
        json_set_flag(entry, "approval", tool->approval);
        json_append(tools, entry);
    }
    json_set(answer, "tools", tools);
    exchange_reply_json(call->x, 200, answer);
    return 0;
}

static void refuse(struct exchange *x, unsigned status, const struct error *err)
{
    json_object *answer = json_new_object();
    json_object *error = json_new_object();

    if (status == 500 && (err->code == ERROR_DISK_FULL || err->code == ERROR_NOT_SAVED))
        status = 507;
    json_set_text(error, "code", error_code_name(err->code));
    json_set_text(error, "message", err->message);
    json_set_flag(answer, "ok", false);
    json_set(answer, "error", error);
    exchange_reply_json(x, status, answer);
}

static const struct route routes[] = {
    {"POST", "/v1/run", route_run, .body_max = BODY_MAX_OF_SERVER},
    {"POST", "/v1/run/cancel", route_cancel_by_key, .urgent = true},
    {"GET", "/v1/tools", route_list_tools, .body_max = 0},
    {"POST", "/v1/tools/{name}", route_call_tool, .body_max = BODY_MAX_OF_SERVER},
    {"GET", "/v1/runs", route_list_runs, .body_max = 0},
    {"GET", "/v1/runs/{id}", route_get_run, .body_max = 0},
    {"GET", "/v1/runs/{id}/logs", route_run_logs, .body_max = 0},
    {"DELETE", "/v1/runs/{id}", route_delete_run, .body_max = 0},
    {"POST", "/v1/runs/{id}/cancel", route_cancel_run, .urgent = true},
    {"GET", "/v1/approvals", route_list_approvals, .body_max = 0},
    {"POST", "/v1/approvals/{id}/allow", route_allow, .body_max = SMALL_BODY},
    {"POST", "/v1/approvals/{id}/deny", route_deny, .body_max = SMALL_BODY},
    {"POST", "/v1/sandboxes", route_create_sandbox, .body_max = BODY_MAX_OF_SERVER},
    {"GET", "/v1/sandboxes", route_list_sandboxes, .body_max = 0},
    {"GET", "/v1/sandboxes/{id}", route_get_sandbox, .body_max = 0},
    {"DELETE", "/v1/sandboxes/{id}", route_kill_sandbox, .body_max = 0},
    {"POST", "/v1/sandboxes/{id}/exec", route_exec, .body_max = BODY_MAX_OF_SERVER},
    {"GET", "/v1/sandboxes/{id}/logs", route_sandbox_logs, .body_max = 0},
    {"GET", "/v1/sandboxes/{id}/ports/{port}", route_get_port, .body_max = 0},
    {"GET", "/v1/sandboxes/{id}/files", route_read_file, .body_max = 0},
    /* Its handler sets the limit, from the sandbox's size. */
    {"PUT", "/v1/sandboxes/{id}/files", route_write_file, .body_max = 0},
    {"POST", "/v1/sandboxes/{id}/extend", route_set_lifetime, .body_max = SMALL_BODY},
    {"POST", "/v1/sandboxes/{id}/allow", route_allow_hosts, .body_max = 1 * MIB},
    {"POST", "/v1/sandboxes/{id}/pause", route_pause, .body_max = SMALL_BODY},
    {"POST", "/v1/sandboxes/{id}/resume", route_resume, .body_max = SMALL_BODY},
    {"POST", "/v1/sandboxes/{id}/fork", route_fork, .body_max = SMALL_BODY},
    {"POST", "/v1/sandboxes/{id}/snapshots", route_create_snapshot, .body_max = SMALL_BODY},
    {"GET", "/v1/snapshots", route_list_snapshots, .body_max = 0},
    {"GET", "/v1/snapshots/{id}", route_get_snapshot, .body_max = 0},
    {"DELETE", "/v1/snapshots/{id}", route_delete_snapshot, .body_max = 0},
    {"POST", "/v1/volumes", route_create_volume, .body_max = SMALL_BODY},
    {"GET", "/v1/volumes", route_list_volumes, .body_max = 0},
    {"GET", "/v1/volumes/{name}", route_get_volume, .body_max = 0},
    {"DELETE", "/v1/volumes/{name}", route_delete_volume, .body_max = 0},
    {"GET", "/v1/volumes/{name}/export", route_export_volume, .body_max = 0},
    /* Its handler sets the limit, from the volume's size. */
    {"POST", "/v1/volumes/{name}/import", route_import_volume, .body_max = 0},
    {"GET", "/v1/keys", route_list_keys, .body_max = 0},
    {"POST", "/v1/keys", route_create_key, .body_max = SMALL_BODY},
    {"DELETE", "/v1/keys/{name}", route_revoke_key, .body_max = 0},
    {"GET", "/v1/audit", route_read_audit, .body_max = 0},
    {"POST", "/mcp", route_mcp, .body_max = BODY_MAX_OF_SERVER},
    {"DELETE", "/mcp", route_end_mcp_session, .body_max = 0},
    {"GET", "/healthz", route_health, .open = true, .urgent = true},
    {"GET", "/metrics", route_metrics, .body_max = 0},
    {"GET", "/openapi.json", route_openapi, .body_max = 0},
    {0},
};

/* Count the runs first, since a run queues its webhook before it ends. */
static size_t busy(void)
{
    const size_t runs = runs_busy();

    return runs + webhooks_busy();
}

const struct front front_native = {routes, refuse, runs_tick, busy, .stop = runs_stop};
