/* The operator's command that announces a request for approval. It runs on the host. */
#pragma once

#include "vmm/base/buffer.h"
#include "vmm/base/child.h"
#include "vmm/policy/policy.h"

/* Starts the hook, if there is one, with `request` on its stdin and nothing of the request in its
 * arguments. It dies with the calling thread, or in the server with the process. */
MUST_CHECK int hook_start(struct child *hook, const struct approval_settings *settings,
                          const char *id, const struct buffer *request, struct error *err);
/* Waits up to 2 s for the hook to exit, kills it otherwise, and returns its status: 127 if it
 * could not be started. */
int hook_finish(struct child *hook);

/* These two are for the server's spawner. The digest names a hook's command and folder. */
struct sha256_digest hook_digest(const struct approval_settings *settings);
MUST_CHECK int hook_exec(struct child *hook, const struct approval_settings *settings,
                         const char *id, int input, bool is_sibling, struct error *err);
