/* mayfly's own API, as openapi.json describes it. */
#pragma once

#include "vmm/server/front.h"

extern const struct front front_native;

/* The handlers in the other files of this folder. */
typedef int route_handler(struct http_call *call, struct error *err);
route_handler route_run, route_call_tool, route_exec;
route_handler route_list_runs, route_get_run, route_run_logs, route_cancel_run, route_delete_run;
route_handler route_cancel_by_key;
route_handler route_list_approvals, route_allow, route_deny;
route_handler route_create_sandbox, route_list_sandboxes, route_get_sandbox, route_kill_sandbox;
route_handler route_set_lifetime, route_allow_hosts, route_pause, route_resume, route_fork;
route_handler route_create_snapshot, route_list_snapshots, route_get_snapshot,
    route_delete_snapshot;
route_handler route_read_file, route_write_file, route_sandbox_logs, route_get_port;
route_handler route_create_volume, route_list_volumes, route_get_volume, route_delete_volume;
route_handler route_export_volume, route_import_volume;
route_handler route_mcp, route_end_mcp_session;
route_handler route_list_keys, route_create_key, route_revoke_key, route_read_audit;
