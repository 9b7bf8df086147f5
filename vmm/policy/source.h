/* Writes parts of a loaded policy in the format of its file. Paths are absolute, so that the result
 * means the same in any folder. The caller releases what is returned. */
#pragma once

#include "vmm/policy/policy.h"

/* All but its `egress`, `limits`, `accepts` and `returns`, which are grants that the caller sets.
 */
json_object *policy_source_of_tool(const struct tool *tool);
json_object *policy_source_of_secret(const struct secret *secret);
json_object *policy_source_of_webhook(const struct webhook_rule *rule,
                                      const struct endpoint *endpoint);

/* Adds to `document` all that the policy restricts or configures, and nothing that it grants. Its
 * "tools" and "egress" must have been set, since rules about anything else are left out. */
void policy_source_add_settings(json_object *document, const struct policy *policy);

/* These set nothing for a 0. */
void policy_source_set_count(json_object *object, const char *key, uint64_t count);
void policy_source_set_size(json_object *object, const char *key, uint64_t size);
void policy_source_set_time(json_object *object, const char *key, uint64_t time);
/* Takes a list or an object, and sets it unless it is empty. */
void policy_source_set_part(json_object *object, const char *key, json_object *part);
