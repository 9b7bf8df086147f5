/* One sandbox's egress rules: the policy's, narrowed by its tool's and by what its caller
 * requests. */
#pragma once

#include <netinet/in.h>

#include "vmm/egress/host.h"
#include "vmm/policy/policy.h"

#define REQUESTED_HOSTS_MAX 1000

/* What a caller asks for. Each list ends with NULL, and may be NULL. */
struct requested_egress {
    const char *const *allow;   /* HOST[:PORT][=ADDRESS] */
    const char *const *secrets; /* NAME@HOST[:PORT] */
    bool none; /* if both lists are empty, grant nothing instead of all that is allowed */
    /* For a session that is resumed or forked: NULL, or what `mayfly allow` last gave it, which may
     * be empty. It replaces the grant that the other members ask for. */
    const char *const *changed;
};

struct requested_host {
    char secret[128]; /* empty for none */
    struct endpoint endpoint;
    char address[INET6_ADDRSTRLEN]; /* empty for none */
};

/* Fails with ERROR_BAD_USAGE. An error about a secret does not quote `text`, in case that holds the
 * secret's value. */
MUST_CHECK int requested_host_parse(const char *text, bool has_secret,
                                    struct requested_host *requested_host, struct error *err);
MUST_CHECK int requested_egress_check(const struct requested_egress *requested, struct error *err);

/* Returns the sandbox's rules in the format of vmm/egress/plan.h, for the caller to release. With
 * no policy, every requested host gets a rule. Returns NULL if a requested host is not granted, and
 * sets *refused to it. `tool` may be NULL. */
json_object *egress_rules_for(const struct policy *policy, const struct tool *tool,
                              const struct requested_egress *requested, const char **refused);

/* The rules that bound a session's grant: all of its policy's. With no policy, they are those that
 * it asked for, which keep their secrets and addresses, and then one that allows anything. */
json_object *egress_rules_of_session(const struct policy *policy, const struct tool *tool,
                                     const struct requested_egress *requested);

/* Turns a list like `allow` into a grant (vmm/egress/grant.h). Returns NULL, and sets *refused, if
 * a host is malformed or not within `rules`. */
json_object *egress_hosts_within(json_object *rules, const char *const *hosts,
                                 const char **refused);

/* Whether a tool's rule lies within one of the policy's. */
bool egress_rule_is_within(const struct egress_rule *own, const struct egress_rule *wide);
