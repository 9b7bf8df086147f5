/* mayfly's own API, as openapi.json describes it. */
#pragma once

#include "vmm/server/front.h"

extern const struct front front_native;

/* The handlers in the other files of this folder. */
typedef int route_handler(struct http_call *call, struct error *err);
route_handler route_run, route_call_tool;
route_handler route_list_runs, route_get_run, route_cancel_run, route_delete_run;
route_handler route_list_approvals, route_allow, route_deny;
