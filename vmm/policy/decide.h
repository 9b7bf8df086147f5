/* Decides whether the policy allows one request. It reads no file or clock, and has no side
 * effects. */
#pragma once

#include "vmm/policy/egress_rules.h"
#include "vmm/policy/history.h"

/* A copy in or out. */
struct policy_copy {
    const char *host;  /* the real path of its descriptor; NULL for an inline file */
    const char *guest; /* for a tool, absolute and without "." or ".." */
    bool is_folder;    /* known only for a copy in */
};

struct policy_request {
    const char *tool;       /* NULL for a command */
    const char *program;    /* the command's first word */
    const char *image;      /* for a command; a tool has its own */
    const char *engine;     /* the one that would really run it; NULL if no VM is needed */
    bool session;           /* it asks for a session, and names no program */
    uint64_t open_sessions; /* how many its caller has already */
    uint64_t lifetime;      /* the least that the session must last; may be 0 */
    bool needs_pull;
    bool builds;            /* its changes would be kept as an image */
    const char *built_name; /* of that image; may be NULL */
    bool weak_jail;
    struct limits limits; /* those that were asked for */
    struct requested_egress requested_egress;
    const char *const *publish; /* each -p; may be NULL */
    json_object *read_files;    /* host files with a tool's input or variables, resolved; or NULL */
    const struct policy_copy *inputs;
    size_t input_count;
    const struct policy_copy *outputs;
    size_t output_count;
    json_object *volumes;           /* [{name, read_only}], or NULL */
    const struct endpoint *webhook; /* where its result would be sent; NULL for nowhere */
    bool is_volume_helper; /* the command and the image are mayfly's own: see volume_actions.h */
    /* mayfly's own part of a build, such as FROM or COPY. It needs no entry in "commands". */
    bool is_build_step;
    bool is_own_image;   /* it is mayfly's choice or is empty, so it needs no entry in "images" */
    bool passed_history; /* this same policy has applied the history's rules to it already */
    const struct history *history; /* NULL if the request names no task */

    /* mayfly's own paths, resolved. No copy may overlap them. Each may be NULL. */
    const char *state_folder;
    const char *audit_log;
    const char *audit_key;
};

/* In order of strictness. */
enum verdict {
    VERDICT_ALLOW,
    VERDICT_APPROVE,
    VERDICT_DENY,
};

struct decision {
    enum verdict verdict;
    char rule[128];       /* the one that decided, or the key where one was missing */
    struct error reason;  /* unless allowed outright */
    json_object *denial;  /* if denied: {"kind", "target", "reason", "rule"} */
    json_object *grants;  /* {"kind", "target", "rule"} for each thing granted */
    struct limits limits; /* what the sandbox gets */
};

void policy_decide(const struct policy *policy, const struct policy_request *request,
                   struct decision *decision);
/* The same for the request's copies alone, into and out of a session that is open. */
void policy_decide_copies(const struct policy *policy, const struct policy_request *request,
                          struct decision *decision);
/* The same for what a command in such a session asks besides: its `max_output` and its webhook. */
void policy_decide_command(const struct policy *policy, const struct policy_request *request,
                           struct decision *decision);
/* With no policy: allows the request, and lists the grants that a policy would have had to make,
 * but for egress. The request's names may be NULL. */
void policy_decide_without(const struct policy_request *request, struct decision *decision);
/* Whether policy_decide() would grant `path` among `read_files`, so that it may be read. */
bool policy_allows_reading(const struct policy *policy, const struct policy_request *request,
                           const char *path);
/* Turns a decision into a denial. Returns false. */
bool decision_deny(struct decision *decision, const char *kind, const char *target,
                   const char *rule, const char *format, ...) PRINTF_LIKE(5, 6);
void decision_free(struct decision *decision);
#define SCOPED_DECISION SCOPED(decision_free)

const char *verdict_name(enum verdict verdict);
