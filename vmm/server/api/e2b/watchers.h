/* Watches that are polled, as the Python SDK's are. Each is an open connection to a supervisor, so
 * it does not outlive this server. Any thread may call these. */
#pragma once

#include "vmm/sandbox/file_call.h"
#include "vmm/server/exchange.h"

struct watcher_id {
    char text[24];
};

/* Takes `watch` on success. */
MUST_CHECK int watchers_add(const struct sandbox_entry *sandbox, struct file_call *watch,
                            struct watcher_id *id, struct error *err);
/* The changes since the last call, as entries_gather() gives them. */
MUST_CHECK json_object *watchers_poll(const struct sandbox_entry *sandbox, const char *id,
                                      struct exchange *x, struct error *err);
MUST_CHECK int watchers_remove(const struct sandbox_entry *sandbox, const char *id,
                               struct error *err);
/* Drops the watchers of sandboxes that have ended. It never waits for a supervisor. */
void watchers_sweep(void);
