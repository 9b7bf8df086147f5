/* Prints the audit log. */
#pragma once

#include "vmm/sandbox/audit_filter.h"

MUST_CHECK int audit_show(const char *path, const struct audit_filter *filter, bool as_json,
                          struct error *err);
/* The same, and then each new event, until nothing reads the output. It waits for a missing log. */
MUST_CHECK int audit_show_following(const char *path, const struct audit_filter *filter,
                                    bool as_json, struct error *err);
