/* One sandbox's watches that are polled, as the Python SDK's are. Any thread may call these. */
#pragma once

#include "vmm/server/exchange.h"
#include "vmm/supervisor/session_file.h"

struct watchers;

struct watcher_id {
    char text[24];
};

MUST_CHECK struct watchers *watchers_new(struct error *err);
void watchers_free(struct watchers **watchers);

/* Takes `watch`. There is room for as many as a session can have. */
struct watcher_id watchers_add(struct watchers *watchers, struct session_file *watch);
/* The changes since the last call, as entries_gather() gives them. */
MUST_CHECK json_object *watchers_poll(struct watchers *watchers, struct exchange *x, const char *id,
                                      struct error *err);
MUST_CHECK int watchers_remove(struct watchers *watchers, const char *id, struct error *err);
