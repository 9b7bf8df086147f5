/* The audit logs that the server's keys write to. There are several if their policies name their
 * own, and the server has no --audit. */
#pragma once

#include "vmm/server/front.h"

/* Of this key's log. They borrow from the tenant. */
struct audit_settings audit_logs_settings(const struct tenant *tenant);
/* An array of the paths of all the logs, each once. */
json_object *audit_logs_list(void);

/* Records, in the caller's log, an event that is no sandbox's. Takes `details`. */
MUST_CHECK int audit_logs_record(const struct http_call *call, const char *event,
                                 json_object *details, struct error *err);

/* Starts a thread that keeps checking whether every log can be written, and logs each change. */
MUST_CHECK int audit_logs_watch(struct error *err);
/* Fails if one cannot, with a message that names no path. It touches no file, so a disk that hangs
 * cannot hold it up. */
MUST_CHECK int audit_logs_check(struct error *err);
