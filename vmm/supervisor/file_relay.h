/* The "file" operation: passes one file call between a client and the agent, on a vsock connection
 * of its own. It checks what the guest sends, and records the call and any content that passes. */
#pragma once

#include "vmm/supervisor/connection.h"

/* Checks that the session may have more work, and records a file call or a copy. */
MUST_CHECK int file_call_admit(struct supervisor *s, json_object *request, struct error *err);

int file_relay_start(struct supervisor *s, struct connection *c, struct error *err);
int file_relay_take(struct supervisor *s, struct connection *c, const struct frame *frame,
                    struct error *err);
int file_relay_advance(struct supervisor *s, struct connection *c, struct error *err);
void file_relay_release(struct supervisor *s, struct connection *c);
void file_relay_watch(struct supervisor *s, struct connection *c);
