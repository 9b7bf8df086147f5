/* Sends a tree without what the agent has added to its trust stores, so that a patch has only the
 * sandbox's own work. The files do not change. */
#pragma once

#include "vmm/base/json.h"
#include "vmm/protocol/tree.h"

/* tree_walk(), with each store as trust_edit_undo() would leave it. */
MUST_CHECK int unedited_walk(int root, const struct tree_filter *filter, struct tree_sink *sink,
                             struct error *err);
