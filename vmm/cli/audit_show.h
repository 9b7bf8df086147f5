/* Prints the audit log. */
#pragma once

#include "vmm/base/calendar.h"
#include "vmm/base/error.h"

/* Whatever is NULL or empty lets every event pass. */
struct audit_filter {
    const char *id;
    const char *task;
    const char *tool;
    const char *event;
    const char *status;
    const char *label; /* KEY=VALUE */
    struct calendar_text since;
    struct calendar_text until; /* the last moment that passes */
    bool json;                  /* print the records themselves */
};

/* Refuses a value that no record could have, which would otherwise show nothing in silence. */
MUST_CHECK int audit_filter_check(const struct audit_filter *filter, struct error *err);
MUST_CHECK int audit_show(const char *path, const struct audit_filter *filter, struct error *err);
