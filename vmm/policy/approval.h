/* Calls that wait for a person's approval. Each is a file in the state folder, with the request on
 * its first line and the answer after it. The waiting process holds a lock on the file. So a
 * request ends when its caller does, and an answer cannot be used for another call.
 *
 * A request that is `lasting` is the exception. It can be answered while no process waits, and a
 * later process that asks exactly the same under the same id gets that answer. */
#pragma once

#include "vmm/base/child.h"
#include "vmm/policy/policy.h"

#define APPROVAL_VERSION 1

/* One request that waits. */
struct approval {
    int folder;
    int file;
    char *id;
    size_t size; /* of the request's line */
    struct sha256_digest digest;
    int64_t deadline;
    bool lasting;
    bool has_hook;
    struct child hook;
};
#define APPROVAL_NONE ((struct approval){.folder = -1, .file = -1, .hook = CHILD_NONE})

/* Announces `request`, an object with an "id" of letters, digits and '-'. It can then be answered.
 * Call approval_close() even after a failure, and on the same thread. */
MUST_CHECK int approval_open(struct approval *approval, const struct approval_settings *settings,
                             json_object *request, bool lasting, struct error *err);
/* Waits until approval_await() would not. Returns false if `cancel` ended the wait. */
bool approval_wait(const struct approval *approval, int cancel);
/* Returns {"answer": "allowed", "denied", "expired" or "cancelled", "request_sha256"}, with "by"
 * and "reason" from whoever answered, and "hook_status" if there is a hook. The wait is cancelled
 * when `cancel` becomes readable; it may be -1. */
MUST_CHECK json_object *approval_await(struct approval *approval, int cancel, struct error *err);
void approval_close(struct approval *approval);
/* A lasting request stays, even once it is answered, until this is called. */
void approval_remove(const char *id);

/* The requests that are waiting, oldest first. `filter`, unless NULL, is asked before each is read:
 * it returns 1 to list it, 0 to leave it out, or fails. */
typedef int approval_filter(void *context, const char *id, size_t size, struct error *err);
MUST_CHECK json_object *approval_list(approval_filter *filter, void *context, struct error *err);
/* Answers a waiting request. `reason` may be NULL. `by` is borrowed; NULL means this process's
 * user. */
MUST_CHECK int approval_answer(const char *id, bool allow, const char *reason, json_object *by,
                               struct error *err);
