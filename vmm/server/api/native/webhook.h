/*
 * Tells a host that the policy names that a run has finished. Notices are signed as the Standard
 * Webhooks specification has it, and tried again for a while if they fail.
 */
#pragma once

#include "vmm/egress/host.h"
#include "vmm/server/tenant.h"

/* Checks a URL's form, and sets the endpoint that the policy must grant. */
MUST_CHECK int webhook_parse(const char *url, const struct policy *policy,
                             struct endpoint *endpoint, struct error *err);
/* Queues a notice of `result`, a JSON object. It goes only where the key's policy allows then. */
void webhook_send(const struct tenant *tenant, const char *url, const char *id, const char *result,
                  size_t size);

/* Starts the attempts that are due. */
void webhooks_tick(void);
/* How many are under way, or have never been tried. */
size_t webhooks_busy(void);
