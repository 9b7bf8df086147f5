/* One attempt to deliver a notice. */
#pragma once

#include "vmm/policy/policy.h"

/* Waits for the answer, which must be 2xx. Fails with ERROR_DENIED if there is no use in another
 * try.
 */
MUST_CHECK int webhook_post(const struct policy *policy, const char *url, const char *id,
                            const struct buffer *body, struct error *err);
