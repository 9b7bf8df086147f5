/* Selects records of the audit log, for `mayfly audit show` and GET /v1/audit. */
#pragma once

#include "vmm/base/calendar.h"
#include "vmm/base/json.h"

struct audit_filter {
    /* One that is NULL matches every record. */
    const char *id; /* or the start of one */
    const char *task;
    const char *tool;
    const char *event;
    const char *status;
    const char *label; /* KEY=VALUE */
    const char *key;   /* the name or id of the API key that called */
    const char *key_id;
    const char *since; /* a date, a time, or a duration before now */
    const char *until; /* the same, and inclusive */

    /* The rest is set by audit_filter_begin(). */
    struct calendar_text earliest;
    struct calendar_text latest;
    json_object *runs; /* by the id of each run that matches: the number of its first record */
};

/* Refuses a filter that no record could match, so that a typo does not just select nothing. */
MUST_CHECK int audit_filter_begin(struct audit_filter *filter, struct error *err);
void audit_filter_end(struct audit_filter *filter);
#define SCOPED_AUDIT_FILTER SCOPED(audit_filter_end)

/* Call it for each record, in order. It remembers runs, whose later records do not repeat all that
 * the filter asks about. */
bool audit_filter_passes(const struct audit_filter *filter, json_object *record);
/* A quick test of a line's text. If it is false, the line need not be parsed or passed in. */
bool audit_filter_may_pass(const struct audit_filter *filter, const char *line);
/* For a reader that stops before the record numbered `next`. Forgets the runs that have ended, and
 * returns the record from which a new filter would have to be fed to know the others. */
uint64_t audit_filter_keep_open(const struct audit_filter *filter, uint64_t next);
