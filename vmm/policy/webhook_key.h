/* The keys that sign webhooks. Each is in an environment variable, in the Standard Webhooks
 * format. */
#pragma once

#include "vmm/base/buffer.h"
#include "vmm/policy/policy.h"

/* Appends the rule's key. Fails with ERROR_BAD_POLICY if its variable is unset or has another form.
 * No error quotes the secret. */
MUST_CHECK int webhook_key_read(const struct webhook_rule *rule, struct buffer *key,
                                struct error *err);
/* Fails unless every rule's key can be read. */
MUST_CHECK int webhook_keys_check(const struct policy *policy, struct error *err);
/* Adds a fault for each variable that is set but malformed. An unset one is not a fault, since a
 * policy may be checked on another machine than its server. */
bool webhook_keys_are_sound(const struct policy *policy, struct faults *faults);
