/* The published risks and controls on which checks bear. A check is evidence, not compliance. */
#pragma once

#include "vmm/base/json.h"

/* [{"id", "framework", "topic", "checks", "verdict"}], for the report's "checks". */
json_object *controls_describe(json_object *checks);
