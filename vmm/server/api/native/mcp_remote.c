#include "vmm/server/api/native/mcp_remote.h"

#include <stdio.h>
#include <string.h>

#include "vmm/base/memory.h"
#include "vmm/mcp/client.h"
#include "vmm/server/api/native/body.h"
#include "vmm/server/api/native/mcp_store.h"
#include "vmm/server/api/native/run_state.h"
#include "vmm/server/api/native/run_worker.h"
#include "vmm/server/node.h"
#include "vmm/server/pacing.h"
#include "vmm/server/sandboxes.h"

/* Each key has its own task of this name. It does not depend on the session, so that connecting
 * again lifts no rule. */
#define DEFAULT_TASK "mcp"
#define TASK_MAX 256
/* A batch is the only way to have several calls in one request. */
#define RUNNING_MAX 4
/* What comes from a guest is held as it came, in a JSON value, and in the text of the answer. */
#define COPIES 4
#define ALWAYS_HELD (1 * MIB)

static struct mcp_remote *remote_of(const struct mcp_call *call)
{
    return CONTAINER_OF(call->settings, struct mcp_remote, settings);
}

static void note_stage(void *call, enum sandbox_stage stage, const struct sandbox_result *result)
{
    mcp_call_note_stage(call, stage, result);
}

static void run(struct mcp_call *call, const struct sandbox_request *request,
                struct sandbox_result *result)
{
    node_tag(result->id);
    run_here(remote_of(call)->http->tenant, request, result,
             (struct run_observer){note_stage, call});
}

/* So that the audit log has it as cancelled, and says by whom. */
static void note_cancel(struct mcp_call *call)
{
    SCOPED_JSON json_object *by = front_describe_caller(remote_of(call)->http);
    char id[SANDBOX_ID_SIZE];

    memcpy(id, call->run_id, sizeof(id));
    node_tag(id);
    SCOPED_RUN struct run *live = run_find_live(id);
    if (live)
        run_interrupt(live, by);
}

static int create(struct mcp_call *call, const struct sandbox_request *request,
                  char id[SANDBOX_ID_SIZE], struct error *err)
{
    const struct mcp_remote *remote = remote_of(call);
    SCOPED_SESSION struct session session = SESSION_NONE;
    struct sandbox_request named = *request;

    named.session.name = remote->name;
    if (sandboxes_create(remote->http, &named, NULL, (struct sha256_digest){0}, &session, err) < 0)
        return -1;
    snprintf(id, SANDBOX_ID_SIZE, "%s", session.entry.id);
    return 0;
}

static int open_sandbox(struct mcp_call *call, const char *id, struct mcp_sandbox *sandbox,
                        struct error *err)
{
    const struct http_call *http = remote_of(call)->http;
    SCOPED_SESSION struct session session = SESSION_NONE;

    if (sandboxes_open(&session, http->tenant, id, err) < 0 ||
        sandboxes_wake_for(call->request.peer, call->request.cancel, &session, err) < 0)
        return -1;
    sandbox->entry = session.entry;
    sandbox->hold = session.hold;
    session.entry = SANDBOX_ENTRY_NONE;
    session.hold = (struct link){.fd = -1};
    return 0;
}

int mcp_remote_kill(const struct http_call *http, const char *id, struct error *err)
{
    SCOPED_SESSION struct session session = SESSION_NONE;
    SCOPED_JSON json_object *by = front_describe_caller(http);

    return sandboxes_open(&session, http->tenant, id, err) < 0
               ? -1
               : sessions_kill(&session, "killed", by, err);
}

static int kill_sandbox(struct mcp_call *call, const char *id, struct error *err)
{
    return mcp_remote_kill(remote_of(call)->http, id, err);
}

static int remember(struct mcp_call *call, const char *id, struct error *err)
{
    const struct mcp_remote *remote = remote_of(call);

    if (remote->name && mcp_store_add(remote->http->tenant, remote->conversation, "", err) < 0)
        return -1;
    return mcp_store_set_sandbox(remote->http->tenant, remote->conversation, id, err);
}

/* A name means whichever sandbox has it now. If none has, the store knows whether one has ended. */
static int recall(struct mcp_call *call, char id[SANDBOX_ID_SIZE], struct error *err)
{
    const struct mcp_remote *remote = remote_of(call);
    SCOPED_SESSION struct session session = SESSION_NONE;
    struct mcp_conversation found = {0};

    if (mcp_store_find(remote->http->tenant, remote->conversation, &found, err) < 0 &&
        (!remote->name || err->code != ERROR_NOT_FOUND))
        return -1;
    memcpy(id, found.sandbox, SANDBOX_ID_SIZE);
    if (!remote->name)
        return 0;
    if (sandboxes_find(&session, remote->http->tenant, remote->name, err) < 0)
        return err->code == ERROR_NOT_FOUND ? 0 : -1;
    snprintf(id, SANDBOX_ID_SIZE, "%s", session.entry.id);
    return strcmp(id, found.sandbox) ? remember(call, id, err) : 0;
}

/* A client can keep a batch's later calls waiting for hours, and they have its request's policy. */
static int begin(struct mcp_call *call, struct error *err)
{
    const struct tenant *tenant = remote_of(call)->http->tenant;
    SCOPED_TENANT struct tenant *now = tenants_find(tenant->id);

    if (!now)
        return fail(err, ERROR_UNAUTHORIZED, "the key ended while the call waited, so nothing ran");
    if (strcmp(now->policy->hash.hex, tenant->policy->hash.hex) != 0)
        return fail(err, ERROR_CONFLICT,
                    "the policy changed while the call waited, so nothing ran: call again");
    return 0;
}

static void finish(struct mcp_call *call)
{
    pacing_charge(account_of(remote_of(call)->http->tenant));
}

static int hold(struct output_budget *budget, size_t size, struct error *err)
{
    struct mcp_remote *remote = CONTAINER_OF(budget, struct mcp_remote, budget);
    struct account *account = account_of(remote->http->tenant);
    const uint64_t amount = COPIES * size;

    if (size == 0 || remote->held + amount <= ALWAYS_HELD)
        share_charge(account, RESOURCE_REQUEST_MEMORY, (int64_t)amount);
    else if (share_take(account, RESOURCE_REQUEST_MEMORY, amount, err) < 0)
        return fail_within(err, "cannot keep the output");
    remote->held += amount;
    return 0;
}

static int read_query(struct mcp_remote *remote, const struct exchange *x, struct error *err)
{
    const char *task = exchange_query(x, "task") ?: DEFAULT_TASK;

    if (query_check(x, FIELDS("task", "sandbox"), err) < 0)
        return -1;
    if (!*task || strlen(task) > TASK_MAX)
        return fail(err, ERROR_BAD_REQUEST, "the URL's task must have 1 to %d bytes", TASK_MAX);
    remote->common.task = task;
    remote->name = exchange_query(x, "sandbox");
    return remote->name ? sandbox_check_name(remote->name, "sandbox", err) : 0;
}

int mcp_remote_init(struct mcp_remote *remote, const struct http_call *http, const char *session,
                    struct error *err)
{
    static const struct mcp_backend backend = {run,      create, open_sandbox, kill_sandbox, recall,
                                               remember, begin,  finish,       note_cancel};

    remote->http = http;
    remote->budget.hold = hold;
    remote->common = front_request(http->tenant);
    remote->common.peer = exchange_peer(http->x);
    remote->common.image = policy_usual_image(http->tenant->policy);
    remote->common.io.budget = &remote->budget;
    if (read_query(remote, http->x, err) < 0)
        return -1;
    /* No session's id has a slash. */
    remote->conversation =
        remote->name ? text_format("%s/%s", service.node ?: "", remote->name) : text_copy(session);
    if (remote->conversation)
        remote->lock_key = text_format("%s %s", http->tenant->id, remote->conversation);
    remote->settings = (struct mcp_settings){&remote->common, &backend, RUNNING_MAX,
                                             .is_remote = true, .conversation = remote->lock_key};
    return 0;
}

void mcp_remote_free(struct mcp_remote *remote)
{
    if (remote->held)
        share_charge(account_of(remote->http->tenant), RESOURCE_REQUEST_MEMORY,
                     -(int64_t)remote->held);
    free(remote->conversation);
    free(remote->lock_key);
}
