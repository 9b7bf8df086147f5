/* What a guest is told of the plan. None of it grants anything: the broker checks each request. */
#pragma once

#include "vmm/base/json.h"

/* Both follow the plan's "hosts", if it has any. */

/* An array of NAME=VALUE: the proxy, the certificates, and the secrets' placeholders. */
json_object *guest_view_variables(json_object *plan);

/* A FRAME_EGRESS, but for its "bundle". */
json_object *guest_view_routes(json_object *plan);
