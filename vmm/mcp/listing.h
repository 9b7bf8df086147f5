/* The tools as tools/list describes them to a model. */
#pragma once

#include "vmm/mcp/catalog.h"

/* The array that tools/list returns. */
json_object *mcp_listing(const struct mcp_settings *settings);
