/* Maps checks to published risks and controls. A pass is evidence, not proof of compliance. */
#pragma once

#include "vmm/base/json.h"

/* [{"id", "framework", "topic", "checks", "verdict"}], for the report's "checks". */
json_object *controls_describe(json_object *checks);
