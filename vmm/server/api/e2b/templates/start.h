/* Starting a sandbox from a template. */
#pragma once

#include "vmm/server/api/e2b/creation.h"
#include "vmm/server/api/e2b/templates/base.h"
#include "vmm/server/sessions.h"

#define TEMPLATE_READY_TIMEOUT (300 * SECOND)

/* Gives the request the build's image, and its size where the request has none. The request then
 * borrows from `base`. */
void template_start_request(struct creation *creation, const struct template_base *base);

/* Runs the build's start command in the new sandbox, and waits for its ready command. If that
 * fails, the sandbox is killed. */
MUST_CHECK int template_start_commands(const struct http_call *call, struct session *session,
                                       const struct template_base *base, struct error *err);
