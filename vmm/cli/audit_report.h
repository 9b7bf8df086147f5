/* `mayfly audit report`: sends a task's story to stdout or to a file. */
#pragma once

#include "vmm/review/task_log.h"

/* `html` is NULL for text on stdout. If the chain does not hold, it fails after the report. */
MUST_CHECK int audit_report(const struct task_query *query, const char *html, struct error *err);
