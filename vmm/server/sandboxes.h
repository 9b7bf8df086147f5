/*
 * What both APIs do to a key's sandboxes and snapshots, on top of sessions.h. Either API can use
 * what the other made, since every note has the same members:
 *
 *   config    what E2B's API shows as it was given; absent if the native API made the sandbox
 *   index     {access_token, traffic_token}, or for a snapshot that has a name, {snapshot_name}
 *
 * A sandbox that ends during one of these calls fails it with ERROR_NOT_FOUND. One that is paused,
 * where it must run, fails it with ERROR_CONFLICT.
 */
#pragma once

#include "vmm/server/front.h"
#include "vmm/server/sessions.h"

/* As in E2B's SDKs. */
#define FORKS_MAX 20

/* Opens one of the tenant's sandboxes, running or paused, by its id. */
MUST_CHECK int sandboxes_open(struct session *session, const struct tenant *tenant, const char *id,
                              struct error *err);
/* The same, by its id or its name. */
MUST_CHECK int sandboxes_find(struct session *session, const struct tenant *tenant,
                              const char *word, struct error *err);
/* Opens one of the tenant's snapshots, by its id or its name. */
MUST_CHECK int sandboxes_find_snapshot(struct session *snapshot, const struct tenant *tenant,
                                       const char *word, struct error *err);
/* After a call to the supervisor has failed: replaces ERROR_SESSION_ENDED with one of the two
 * errors above. Returns -1. */
int sandboxes_explain(struct session *session, struct error *err);

/*
 * Starts a sandbox for the caller, and opens it. `request` comes from front_request(). `config` is
 * borrowed, and may be NULL. If the call repeats an Idempotency-Key, `fingerprint` must be that of
 * the first call, whose sandbox is then opened.
 */
MUST_CHECK int sandboxes_create(const struct http_call *call, const struct sandbox_request *request,
                                json_object *config, struct sha256_digest fingerprint,
                                struct session *session, struct error *err);
/* Makes a request start from a snapshot. It then borrows from `origin`, which the caller closes. */
MUST_CHECK int sandboxes_start_from(struct sandbox_request *request, struct session *snapshot,
                                    struct origin_vm *origin, struct error *err);

/* These bring `session` up to date. The policy caps each `lifetime`, which counts from now. */

/* Call before any work in a sandbox, once the caller is known. Resumes it if it wakes on use, and
 * keeps it from going idle until `session` is closed. Fails unless it then runs. */
MUST_CHECK int sandboxes_wake(const struct http_call *call, struct session *session,
                              struct error *err);
/* The same with no call, but one that does not wake is left paused. `cancel` may be -1. */
MUST_CHECK int sandboxes_wake_for(const char *peer, int cancel, struct session *session,
                                  struct error *err);
MUST_CHECK int sandboxes_set_lifetime(const struct http_call *call, struct session *session,
                                      int64_t lifetime, struct error *err);
/* Replaces its grant: see vmm/sandbox/allow.h. */
MUST_CHECK int sandboxes_allow(const struct http_call *call, struct session *session,
                               const char *const *hosts, struct error *err);
/* Returns 1, or 0 if it was paused already. */
MUST_CHECK int sandboxes_pause(const struct http_call *call, struct session *session,
                               bool disk_only, struct error *err);

/* The next two read only the `lifetime` and `disk_only` of their order. */

/* Returns 1, or 0 if it was running already. It then gets at least the lifetime. */
MUST_CHECK int sandboxes_resume(const struct http_call *call, struct session *session,
                                struct saved_order order, struct error *err);
/* Starts up to FORKS_MAX copies side by side. `visit` gets each one, or else why it failed. */
typedef void fork_visitor(void *context, const struct session *fork, const struct error *failure);
MUST_CHECK int sandboxes_fork(const struct http_call *call, struct session *session,
                              struct saved_order order, size_t count, fork_visitor *visit,
                              void *context, struct error *err);

/* `name` may be NULL. So may `replaced`, a snapshot that is removed once the new one is kept. */
MUST_CHECK int sandboxes_snapshot(struct session *session, const char *name,
                                  struct session *replaced, bool disk_only,
                                  char id[SANDBOX_ID_SIZE], struct error *err);
