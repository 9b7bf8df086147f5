/* One attempt to deliver a webhook. */
#pragma once

#include "vmm/policy/policy.h"

/* Waits for the answer, which must be 2xx. Fails with ERROR_DENIED if a retry would be useless. */
MUST_CHECK int webhook_post(const struct policy *policy, const char *url, const char *id,
                            const struct buffer *body, struct error *err);
