/* What E2B calls a sandbox: a session, with its owner, its tokens and the thread that runs it. */
#pragma once

#include "vmm/base/thread.h"
#include "vmm/sandbox/result.h"
#include "vmm/server/capacity.h"
#include "vmm/server/front.h"
#include "vmm/server/node.h"
#include "vmm/supervisor/session_snapshot.h"

#define E2B_SANDBOX_TOKEN_SIZE 32

/* A struct never changes kind. Pausing and resuming each make a new one, with the same id and
 * tokens. */
enum e2b_sandbox_kind {
    E2B_SANDBOX_RUNNING,
    E2B_SANDBOX_PAUSED,
    E2B_SANDBOX_SNAPSHOT,
};

enum e2b_sandbox_stage {
    E2B_SANDBOX_STARTING,
    E2B_SANDBOX_OPENED,
    E2B_SANDBOX_GONE,
};

/* Nothing above `reservation` changes once the sandbox is started or in the snapshot store. */
struct e2b_sandbox {
    enum e2b_sandbox_kind kind;
    char id[SANDBOX_ID_SIZE]; /* as in the audit log */
    char access_token[NODE_TAG_MAX + 2 * E2B_SANDBOX_TOKEN_SIZE + 1];
    char traffic_token[2 * E2B_SANDBOX_TOKEN_SIZE + 1];
    int64_t serial; /* rises with each, and says nothing of other tenants */
    char peer[64];
    struct tenant *tenant;
    struct session *session;
    struct interpreter *interpreter;
    struct watchers *watchers;

    /* What it was created with. Threads share `config`, so they copy whatever they keep of it. */
    json_object *config;
    const char *template;
    json_object *variables;
    const char **env;
    const char **allow;
    struct sha256_digest retry_key; /* all zeros without an Idempotency-Key */
    struct sha256_digest config_hash;
    struct sandbox_request request;

    /* Set instead of `session` for one that is in the snapshot store. */
    struct session_snapshot *snapshot;
    struct session_facts facts;
    const char *name; /* may be NULL */

    /* Only its thread uses these, until E2B_SANDBOX_GONE. */
    struct reservation *reservation;
    struct sandbox_result result;

    atomic_uint holders;
    pthread_mutex_t resume_lock; /* held to resume or kill a paused one */

    /* Under the lock of its list. */
    enum e2b_sandbox_stage stage;
    struct e2b_sandbox *next;
};

/* Takes `config`, the creation request's body. The caller fills in the rest of what it is created
 * with, and `session`. */
MUST_CHECK struct e2b_sandbox *e2b_sandbox_new(struct tenant *tenant, const char *peer,
                                               json_object *config, struct error *err);
struct e2b_sandbox *e2b_sandbox_hold(struct e2b_sandbox *sandbox);
void e2b_sandbox_release(struct e2b_sandbox **sandbox);
#define SCOPED_E2B_SANDBOX SCOPED(e2b_sandbox_release)

bool e2b_sandbox_is_owned_by(const struct e2b_sandbox *sandbox, const struct tenant *tenant);
struct session_facts e2b_sandbox_facts(const struct e2b_sandbox *sandbox);

/* Starts its thread. If its owner has a sandbox with the same retry key, *sandbox becomes that one
 * instead. */
MUST_CHECK int e2b_sandbox_launch(struct e2b_sandbox **sandbox, struct error *err);
/* Waits until it is open, and gives up when `cancel` (or -1) becomes readable. */
MUST_CHECK int e2b_sandbox_await(struct e2b_sandbox *sandbox, int cancel, struct error *err);
/* Ends it, and waits until its VM has gone and that is in the audit log. */
void e2b_sandbox_kill(struct e2b_sandbox *sandbox);

/* These return references to open ones. `matches` is called under the registry's lock. */
struct e2b_sandbox *e2b_sandbox_find(bool (*matches)(const struct e2b_sandbox *sandbox,
                                                     const void *wanted),
                                     const void *wanted);
struct e2b_sandbox *e2b_sandbox_find_id(const char *id);
/* A tenant's, as a list that ends with NULL. With no tenant, all of them, open or not. */
MUST_CHECK struct e2b_sandbox **e2b_sandbox_list(const struct tenant *tenant, struct error *err);
/* The same, from a linked list of sandboxes whose lock is held. */
MUST_CHECK struct e2b_sandbox **e2b_sandbox_gather(struct e2b_sandbox *first,
                                                   const struct tenant *tenant, struct error *err);
void e2b_sandbox_list_release(struct e2b_sandbox ***list);

/* The hooks for struct front. */
void e2b_sandboxes_tick(void);
size_t e2b_sandboxes_busy(void);
void e2b_sandboxes_stop(void);
void e2b_sandboxes_metrics(struct buffer *page);
