/*
 * Webhooks tell a host, which the policy must name, that a run has finished. They are signed as in
 * the Standard Webhooks specification, and retried for a while if they fail. They wait in their
 * key's store of runs, so one may be sent twice if the server is killed, but none is lost.
 */
#pragma once

#include "vmm/egress/host.h"
#include "vmm/server/tenant.h"

/* Checks a URL's form, and sets the endpoint that the policy must grant. */
MUST_CHECK int webhook_parse(const char *url, const struct policy *policy,
                             struct endpoint *endpoint, struct error *err);
struct run_store;

/* Starts the attempts that are due. Each checks the key's current policy. */
void webhooks_send_due(struct run_store *store);
/* How many attempts are under way. */
size_t webhooks_busy(void);
