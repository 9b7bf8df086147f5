/* Reads one task's events from the audit log, in order, and checks the chain in the same reading.
 * Memory does not grow with the log or the task: only calls that are still open are held. */
#pragma once

#include "vmm/audit/verify.h"

struct task_query {
    struct audit_settings log;
    const char *task;
    const char *key;  /* the name or id of the API key whose task it is; NULL for anyone's */
    bool without_key; /* only what was asked with no key */
};

/* One run, call or session. Some events, such as a volume's, belong to none, and get one that has
 * no request. So do those whose request has expired. */
struct task_call {
    char *id;
    uint64_t number;       /* among the task's requests, from 1; 0 with no request */
    json_object *request;  /* these two may be NULL */
    json_object *decision; /* the last one before it started */
    bool has_started;
    bool has_result;
    bool was_denied; /* before it started */

    /* For the visitor, to bound what it shows: how many were allowed, and denied. */
    uint64_t egress_counts[2];

    json_object *open_egress; /* the rest is the reader's own */
    size_t weight;
};

/* Two events differ from the log's:
 *
 *   "egress"  comes once for each request, when it has ended, with the members of its "egress_end"
 *             if there is one. Its verdict is "deny" if it was stopped after being allowed.
 *   "end"     has no record. It follows a call's last event, or else the end of the log. */
struct task_event {
    struct task_call *call;
    const char *name;
    json_object *record;
    bool follows_break; /* in the chain */
};
typedef int task_visitor(void *context, const struct task_event *event, struct error *err);

struct task_chain {
    struct audit_verification found;
    struct error fault; /* has a code if the chain does not hold, or could not be checked */
    size_t torn_lines;
};

/* Fails if the log has nothing of the task, or if the visitor does. A broken chain is only noted in
 * `chain`. Records may then be forged, so the visitor must not rely on their members. */
MUST_CHECK int task_log_read(const struct task_query *query, task_visitor *visit, void *context,
                             struct task_chain *chain, struct error *err);

/* Members of records. One that is absent, or of another type, is "", NULL or 0. */
const char *record_text(json_object *record, const char *key);
json_object *record_list(json_object *record, const char *key);
json_object *record_item(json_object *list, size_t index);
bool record_is(json_object *record, const char *key, const char *text);
