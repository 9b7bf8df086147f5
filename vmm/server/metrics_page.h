/* The page that GET /metrics answers with. */
#pragma once

#include "vmm/base/buffer.h"
#include "vmm/server/tenant.h"

/* Appends the totals, and the series of the keys that `reader` may see. */
void metrics_page_print(struct buffer *page, const struct tenant *reader);
