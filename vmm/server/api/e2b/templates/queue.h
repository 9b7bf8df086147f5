/*
 * The builds that this server runs. Each has a thread. A key's builds run one at a time, in the
 * order in which they were started, which bounds what the key takes of the image converter.
 */
#pragma once

#include "vmm/server/api/e2b/templates/store.h"
#include "vmm/server/front.h"

/* Starts a build that was waiting, and saves the template. `order` is the request's body, which has
 * been checked, and is copied. */
MUST_CHECK int queue_start(const struct http_call *call, const struct template_store *store,
                           json_object *template, json_object *build, json_object *order,
                           struct error *err);
/* Ends a build that has not finished, and records that. The caller saves the template. */
MUST_CHECK int queue_cancel(const struct http_call *call, json_object *template, json_object *build,
                            const char *why, struct error *err);
/* Call with no store open, after a tag or a template has gone: frees the images that nothing needs.
 * If a build is running, that does it when it ends. */
void queue_collect(const struct tenant *tenant);

/* As in struct front. A drain does not wait for builds: a client starts again from the cache. */
void queue_tick(void);
size_t queue_busy(void);
void queue_stop(void);
