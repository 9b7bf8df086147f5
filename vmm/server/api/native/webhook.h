/*
 * Webhooks tell a host, which the policy must name, that a run has finished. They are signed as in
 * the Standard Webhooks specification, and retried for a while if they fail.
 */
#pragma once

#include "vmm/egress/host.h"
#include "vmm/server/tenant.h"

/* Checks a URL's form, and sets the endpoint that the policy must grant. */
MUST_CHECK int webhook_parse(const char *url, const struct policy *policy,
                             struct endpoint *endpoint, struct error *err);
/* Queues a webhook with `result`, a JSON object. Each attempt checks the key's current policy. */
void webhook_send(const struct tenant *tenant, const char *url, const char *id, const char *result,
                  size_t size);

/* Starts the attempts that are due. */
void webhooks_tick(void);
/* How many webhooks are being sent, or have not been tried yet. */
size_t webhooks_busy(void);
