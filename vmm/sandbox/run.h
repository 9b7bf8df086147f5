/*
 * Takes a request through a sandbox's life, from a front end: admission, a supervisor, the copies
 * in, the command, the copies out, and the audit records of all those. A session stops after the
 * copies in, and is left to its supervisor.
 *
 * A request with `within` goes through the same stages in a session that is open, and needs no
 * supervisor. Its result gets the session's id. Its command is killed if this process ends, unless
 * it is detached: that one has no stdin, and no timeout unless one is given.
 *
 * sandbox_advance() works until the next point at which a front end may want to act:
 *
 *     SCOPED_SANDBOX struct sandbox *sandbox = sandbox_new(&request, &supervisor, &result);
 *     while (sandbox_advance(sandbox) != SANDBOX_DONE)
 *         continue;
 *
 * There is no global state, so any thread may do this. Every failure is reported in the result.
 */
#pragma once

#include "vmm/sandbox/launch.h"
#include "vmm/sandbox/request.h"
#include "vmm/sandbox/result.h"

/* In order. All but the last may be skipped. */
enum sandbox_stage {
    SANDBOX_NEW,
    SANDBOX_AWAITING_APPROVAL, /* `mayfly approvals allow` can now answer for the result's id */
    SANDBOX_ADMITTED,          /* it is allowed, and has no VM yet */
    SANDBOX_STARTED,           /* its command is running */
    SANDBOX_RECORDED,          /* the result is final, and only teardown is left */
    SANDBOX_DONE,
};

struct sandbox;

/* All three are borrowed. `result` comes from sandbox_result_init(). `supervisor` may be
 * SUPERVISOR_NONE until SANDBOX_ADMITTED has passed, and one is then spawned. If a session opens,
 * the result's `detached` is set, and the supervisor's process is the caller's to reap. */
struct sandbox *sandbox_new(const struct sandbox_request *request,
                            struct supervisor_handle *supervisor, struct sandbox_result *result);
enum sandbox_stage sandbox_advance(struct sandbox *sandbox);
/* Only before the first advance, or at SANDBOX_DONE. A request that is stored may also be freed at
 * SANDBOX_AWAITING_APPROVAL or SANDBOX_ADMITTED, and is then left for a later process. */
void sandbox_free(struct sandbox **sandbox);
#define SCOPED_SANDBOX SCOPED(sandbox_free)

/* At SANDBOX_AWAITING_APPROVAL: waits for an answer, the timeout or `cancel`, and acts on none. */
void sandbox_await_answer(const struct sandbox *sandbox);
/* There, or at SANDBOX_ADMITTED: makes the next advance fail, and record that. */
void sandbox_refuse(struct sandbox *sandbox, const struct error *err);
/* From SANDBOX_ADMITTED on: its spec (spec.h), borrowed. */
json_object *sandbox_spec(const struct sandbox *sandbox);
/* At SANDBOX_ADMITTED: the spec's "vm" and its image, both borrowed, for a pool to match.
 * NULL if it cannot use a pooled VM. */
json_object *sandbox_poolable_vm(const struct sandbox *sandbox, const struct image **image);
