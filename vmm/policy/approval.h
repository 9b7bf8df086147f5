/* Calls that wait for a person's approval. Each is a file in the state folder, with the request on
 * its first line and the answer after it. The waiting process holds a lock on the file. So a
 * request ends when its caller does, and an answer cannot be used for another call. */
#pragma once

#include "vmm/policy/policy.h"

#define APPROVAL_VERSION 1

/* Announces `request`, an object with an "id" of letters, digits and '-', and waits. Returns
 * {"answer": "allowed", "denied", "expired" or "cancelled", "request_sha256"}, with "by" and
 * "reason" from whoever answered, and "hook_status" if there is a hook. The wait is cancelled when
 * `cancel` becomes readable; it may be -1. `on_waiting`, if any, is called once the request can be
 * answered. */
MUST_CHECK json_object *approval_ask(const struct approval_settings *settings, json_object *request,
                                     int cancel, void (*on_waiting)(void *context, const char *id),
                                     void *context, struct error *err);

/* The requests that are waiting, oldest first. */
MUST_CHECK json_object *approval_list(struct error *err);
/* Answers a waiting request. `reason` may be NULL. `by` is borrowed; NULL means this process's
 * user. */
MUST_CHECK int approval_answer(const char *id, bool allow, const char *reason, json_object *by,
                               struct error *err);
