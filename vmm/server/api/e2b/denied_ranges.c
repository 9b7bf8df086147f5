#include "vmm/server/api/e2b/denied_ranges.h"

#include <stdio.h>

#include "vmm/base/json_list.h"
#include "vmm/egress/address.h"
#include "vmm/policy/egress_rules.h"

#define DENIED_RANGES_MAX 1000

/* Adds to `denied` the host of each rule that dials an address in the range. */
static int add_denied(const struct policy *policy, const char *text, json_object *denied,
                      struct error *err)
{
    struct address_range range;
    struct in6_addr address;

    if (!address_range_parse(text, &range))
        return fail(err, ERROR_BAD_REQUEST,
                    "'denyOut' takes addresses and ranges, such as 192.0.2.0/24, not '%.100s'",
                    text);
    for (const struct egress_rule *rule = policy ? policy->egress : NULL; rule; rule = rule->next) {
        if (rule->tools_only)
            continue;
        if (address_parse(rule->address ?: rule->host, &address)) {
            if (address_range_has(&range, &address))
                json_set_flag(denied, rule->host, true);
        } else if (!address_range_is_private(&range)) {
            return fail(err, ERROR_NOT_SUPPORTED,
                        "'denyOut' cannot deny %.100s, since the policy grants %s at any public "
                        "address: list what is wanted in 'allowOut'",
                        text, rule->host);
        }
    }
    return 0;
}

/* A host that is asked for gets every rule that overlaps it, so none of those may be denied. */
static bool overlaps(json_object *denied, const char *host)
{
    json_object_object_foreach (denied, other, flag) {
        (void)flag;
        if (host_covers(other, host) || host_covers(host, other))
            return true;
    }
    return false;
}

json_object *denied_ranges_spare(const struct policy *policy, const char *const *ranges,
                                 struct error *err)
{
    SCOPED_JSON json_object *denied = json_new_object();

    for (size_t i = 0; ranges[i]; i++) {
        if (i == DENIED_RANGES_MAX) {
            error_set(err, ERROR_BAD_REQUEST, "'denyOut' has over %d entries", DENIED_RANGES_MAX);
            return NULL;
        }
        if (add_denied(policy, ranges[i], denied, err) < 0)
            return NULL;
    }
    json_object *spared = json_new_array();
    for (const struct egress_rule *rule = policy ? policy->egress : NULL; rule; rule = rule->next) {
        struct endpoint endpoint = {.port = (uint16_t)rule->port};

        snprintf(endpoint.host, sizeof(endpoint.host), "%s", rule->host);
        if (!rule->tools_only && !overlaps(denied, rule->host))
            json_append_text(spared, endpoint_format(&endpoint, 0).text);
    }
    return spared;
}
