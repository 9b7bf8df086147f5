/* What E2B calls a sandbox: a session, with its owner, its tokens and the thread that runs it. */
#pragma once

#include "vmm/base/thread.h"
#include "vmm/sandbox/result.h"
#include "vmm/server/capacity.h"
#include "vmm/server/front.h"
#include "vmm/server/node.h"
#include "vmm/supervisor/session_snapshot.h"

#define BOX_TOKEN_SIZE 32

/* A box keeps its kind: pausing and resuming each make a new one, with the same id and tokens. */
enum box_kind {
    BOX_RUNNING,
    BOX_PAUSED,
    BOX_SNAPSHOT,
};

enum box_stage {
    BOX_STARTING,
    BOX_OPENED,
    BOX_GONE,
};

/* Nothing above `ticket` changes once it has been started or put in the vault. */
struct box {
    enum box_kind kind;
    char id[SANDBOX_ID_SIZE]; /* as in the audit log */
    char access_token[NODE_TAG_MAX + 2 * BOX_TOKEN_SIZE + 1];
    char traffic_token[2 * BOX_TOKEN_SIZE + 1];
    int64_t serial; /* rises with each, and says nothing of other tenants */
    char peer[64];
    struct tenant *tenant;
    struct session *session;
    struct interpreter *interpreter;
    struct watchers *watchers;

    /* What it was created with. Threads share `order`, so they copy whatever they keep of it. */
    json_object *order;
    const char *template;
    json_object *variables;
    const char **env;
    const char **allow;
    struct sha256_digest retry_key; /* all zeros without an Idempotency-Key */
    struct sha256_digest order_hash;
    struct sandbox_request request;

    /* In the vault, in place of a session. */
    struct session_snapshot *snapshot;
    struct session_facts facts;
    const char *name; /* may be NULL */

    /* Its thread's, until it has gone. */
    struct ticket *ticket;
    struct sandbox_result result;

    atomic_uint holders;
    pthread_mutex_t turn; /* held to resume or kill a paused one */

    /* Under the lock of its list. */
    enum box_stage stage;
    struct box *next;
};

/* Takes `order`. The caller fills in the rest of what it is created with, and `session`. */
MUST_CHECK struct box *box_new(struct tenant *tenant, const char *peer, json_object *order,
                               struct error *err);
struct box *box_hold(struct box *box);
void box_release(struct box **box);
#define SCOPED_BOX SCOPED(box_release)

bool box_is_owned_by(const struct box *box, const struct tenant *tenant);
struct session_facts box_facts(const struct box *box);

/* Starts its thread. If its owner has one with the same retry key, *box becomes that one instead.
 */
MUST_CHECK int box_launch(struct box **box, struct error *err);
/* Waits until it is open, and gives up when `cancel` (or -1) becomes readable. */
MUST_CHECK int box_await(struct box *box, int cancel, struct error *err);
/* Ends it, and waits until its VM has gone and that is on record. */
void box_kill(struct box *box);

/* These return references to open ones. `matches` is called under the registry's lock. */
struct box *box_find(bool (*matches)(const struct box *box, const void *wanted),
                     const void *wanted);
struct box *box_find_id(const char *id);
/* A tenant's, as a list that ends with NULL. With no tenant, all of them, open or not. */
MUST_CHECK struct box **box_list(const struct tenant *tenant, struct error *err);
/* The same, from a chain of boxes whose lock is held. */
MUST_CHECK struct box **box_gather(struct box *first, const struct tenant *tenant,
                                   struct error *err);
void box_list_release(struct box ***list);

/* As struct front has them. */
void boxes_tick(void);
size_t boxes_busy(void);
void boxes_stop(void);
void boxes_metrics(struct buffer *page);
