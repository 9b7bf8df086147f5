/* The server's log: a line of JSON on stderr for each event. */
#pragma once

#include "vmm/base/json.h"

/* The lines for requests, which keys share. Those past a key's share are dropped. */
#define LOG_REQUESTS_PER_MINUTE 20000

/* Takes `details`, an object or NULL. It must hold no secret. */
void log_event(const char *event, json_object *details);
void log_failure(const char *event, const struct error *err);
