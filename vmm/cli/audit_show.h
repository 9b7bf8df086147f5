/* Prints the audit log. */
#pragma once

#include "vmm/base/calendar.h"
#include "vmm/base/error.h"

/* A member that is NULL or empty matches every event. */
struct audit_filter {
    const char *id;
    const char *task;
    const char *tool;
    const char *event;
    const char *status;
    const char *label; /* KEY=VALUE */
    struct calendar_text since;
    struct calendar_text until; /* inclusive */
    bool json;                  /* print each record as JSON */
};

/* Rejects a filter that no record could match, so that a typo does not just print nothing. */
MUST_CHECK int audit_filter_check(const struct audit_filter *filter, struct error *err);
MUST_CHECK int audit_show(const char *path, const struct audit_filter *filter, struct error *err);
