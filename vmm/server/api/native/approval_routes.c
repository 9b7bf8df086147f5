/* The routes for calls that await approval. They show only this server's runs. */
#include <string.h>

#include "vmm/policy/approval.h"
#include "vmm/server/api/native/routes.h"
#include "vmm/server/api/native/run.h"

#define REASON_MAX 1000

static bool is_own(const struct tenant *tenant, const char *id)
{
    SCOPED_TENANT struct tenant *owner = run_find_owner(id);

    return owner && !strcmp(owner->id, tenant->id);
}

static bool may_answer(const struct tenant *tenant, const char *id)
{
    SCOPED_TENANT struct tenant *owner = run_find_owner(id);

    return owner && tenant_approves(tenant, owner);
}

/* A request is held as its text, its values and the answer. */
static int is_visible(void *context, const char *id, size_t size, struct error *err)
{
    const struct http_call *call = context;

    if (!is_own(call->tenant, id) && !may_answer(call->tenant, id))
        return 0;
    return exchange_hold(call->x, 3 * size, err) < 0 ? -1 : 1;
}

int route_list_approvals(struct http_call *call, struct error *err)
{
    json_object *visible = approval_list(is_visible, call, err);

    if (!visible)
        return -1;
    json_object *answer = json_new_object();
    json_set(answer, "approvals", visible);
    exchange_reply_json(call->x, 200, answer);
    return 0;
}

static int answer(struct http_call *call, bool allowed, struct error *err)
{
    const char *id = call->parameters[0];
    SCOPED_JSON json_object *body = exchange_read_json(call->x, err);
    SCOPED_JSON json_object *by = json_new_object();
    const char *reason = json_get_text(body, "reason");

    if (!body || front_renew_key(call, err) < 0)
        return -1;
    if (json_object_object_length(body) != (reason != NULL) ||
        (reason && strlen(reason) > REASON_MAX))
        return fail(err, ERROR_BAD_REQUEST, "the only field is \"reason\", of at most %d bytes",
                    REASON_MAX);
    if (is_own(call->tenant, id))
        return fail(err, ERROR_FORBIDDEN,
                    "the key that asks cannot answer: it can only cancel the run");
    json_set_text(by, "key", call->tenant->name);
    json_set_text(by, "key_id", call->tenant->id);
    json_set_text(by, "peer", exchange_peer(call->x));
    if (!may_answer(call->tenant, id))
        return fail(err, ERROR_NOT_FOUND, "no such call waits for this key's answer");
    if (approval_answer(id, allowed, reason, by, err) < 0)
        return -1;
    exchange_reply(call->x, 204, NULL, NULL, 0);
    return 0;
}

int route_allow(struct http_call *call, struct error *err)
{
    return answer(call, true, err);
}

int route_deny(struct http_call *call, struct error *err)
{
    return answer(call, false, err);
}
