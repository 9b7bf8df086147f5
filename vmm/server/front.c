#include "vmm/server/front.h"

#include <stdio.h>
#include <string.h>

#include "vmm/base/calendar.h"
#include "vmm/base/memory.h"
#include "vmm/server/cgroups.h"
#include "vmm/server/log.h"
#include "vmm/server/metrics.h"
#include "vmm/server/pacing.h"
#include "vmm/server/pool.h"
#include "vmm/server/usage.h"

#define RETRY_AFTER_SECONDS "1"
#define IDEMPOTENCY_KEY_MAX 255

struct service service;

static const struct metric requests = {"mayfly_http_requests_total",
                                       "Requests, by route and status."};

unsigned front_status(const struct error *err)
{
    static const struct {
        enum error_code code;
        unsigned status;
    } statuses[] = {
        {ERROR_BAD_REQUEST, 400},   {ERROR_BAD_USAGE, 400},    {ERROR_BAD_JSON, 400},
        {ERROR_BAD_BASE64, 400},    {ERROR_BAD_PATH, 400},     {ERROR_IMAGE_NOT_FOUND, 400},
        {ERROR_CLIENT_GONE, 400},   {ERROR_UNAUTHORIZED, 401}, {ERROR_DENIED, 403},
        {ERROR_FORBIDDEN, 403},     {ERROR_NOT_FOUND, 404},    {ERROR_BAD_METHOD, 405},
        {ERROR_CONFLICT, 409},      {ERROR_INTERRUPTED, 409},  {ERROR_RESULT_DROPPED, 410},
        {ERROR_TOO_LARGE, 413},     {ERROR_OVERLOADED, 429},   {ERROR_QUOTA_EXCEEDED, 429},
        {ERROR_NOT_SUPPORTED, 501}, {ERROR_DRAINING, 503},     {ERROR_BAD_USER, 400},
        {ERROR_EXISTS, 409},        {ERROR_BAD_SNAPSHOT, 409}, {ERROR_INCOMPATIBLE_SNAPSHOT, 409},
    };

    for (size_t i = 0; i < ARRAY_LEN(statuses); i++) {
        if (err->code == statuses[i].code)
            return statuses[i].status;
    }
    return 500;
}

void front_set_status_headers(struct exchange *x, unsigned status)
{
    if (status == 429 || status == 503)
        exchange_set_header(x, "Retry-After", RETRY_AFTER_SECONDS);
    if (status == 401)
        exchange_set_header(x, "WWW-Authenticate", "Bearer");
}

static void refuse_as(const struct front *front, struct exchange *x, const struct error *err)
{
    front_set_status_headers(x, front_status(err));
    front->refuse(x, front_status(err), err);
}

void front_refuse(struct exchange *x, const struct error *err)
{
    refuse_as(fronts[0], x, err);
}

/* The parameters are copied to `storage`, which is larger than the path. */
static bool path_matches(const char *pattern, const char *path, struct http_call *call,
                         char *storage)
{
    for (size_t count = 0; *pattern;) {
        if (*pattern != '{') {
            if (*pattern++ != *path++)
                return false;
            continue;
        }
        pattern += strcspn(pattern, "}") + 1;
        const bool is_rest = pattern[-2] == '.';
        const size_t length = is_rest ? strlen(path) : strcspn(path, "/");
        if ((length == 0 && !is_rest) || count == ROUTE_PARAMETERS_MAX)
            return false;
        call->parameters[count++] = memcpy(storage, path, length);
        storage[length] = '\0';
        storage += length + 1;
        path += length;
    }
    return !*path;
}

struct routing {
    const struct front *front;
    const struct route *route;
    char allowed[64]; /* the methods of the routes that have the path */
};

static int find_route(struct http_call *call, char *storage, struct routing *found,
                      struct error *err)
{
    const char *given = exchange_method(call->x);
    const char *method = strcmp(given, "HEAD") ? given : "GET";

    for (const struct front *const *front = fronts; *front; front++) {
        if ((*front)->claims && (*front)->claims(call->x)) {
            found->front = *front;
            found->route = (*front)->routes;
            return 0;
        }
    }
    for (const struct front *const *front = fronts; *front; front++) {
        for (const struct route *route = (*front)->routes; route->path && !(*front)->claims;
             route++) {
            if (!path_matches(route->path, exchange_path(call->x), call, storage))
                continue;
            found->front = *front;
            if (!route->method || !strcmp(route->method, method)) {
                found->route = route;
                return 0;
            }
            size_t used = strlen(found->allowed);
            snprintf(found->allowed + used, sizeof(found->allowed) - used, "%s%s", used ? ", " : "",
                     route->method);
        }
    }
    if (!*found->allowed)
        return fail(err, ERROR_NOT_FOUND, "there is no such route: GET /openapi.json lists them");
    exchange_set_header(call->x, "Allow", found->allowed);
    return fail(err, ERROR_BAD_METHOD, "this route takes %s", found->allowed);
}

static int authenticate(struct http_call *call, struct error *err)
{
    const char *authorization = exchange_header(call->x, "Authorization");
    const char *secret = exchange_header(call->x, "X-API-KEY");
    const size_t scheme = strlen("Bearer ");

    if (!secret && authorization && !strncasecmp(authorization, "Bearer ", scheme))
        secret = authorization + scheme + strspn(authorization + scheme, " ");
    if (!secret)
        return fail(err, ERROR_UNAUTHORIZED,
                    "send an API key, as 'Authorization: Bearer KEY' or 'X-API-KEY: KEY'");
    call->tenant = tenants_authenticate(secret);
    return call->tenant ? 0
                        : fail(err, ERROR_UNAUTHORIZED, "the API key is wrong, revoked or expired");
}

int front_renew_key(struct http_call *call, struct error *err)
{
    tenant_release(&call->tenant);
    return authenticate(call, err);
}

json_object *front_read_json(struct http_call *call, struct error *err)
{
    SCOPED_JSON json_object *body = exchange_read_json(call->x, err);

    return body && front_renew_key(call, err) == 0 ? TAKE(body) : NULL;
}

int front_idempotency_key(const struct http_call *call, const char **key, struct error *err)
{
    *key = exchange_header(call->x, "Idempotency-Key");
    if (*key && (!**key || strlen(*key) > IDEMPOTENCY_KEY_MAX))
        return fail(err, ERROR_BAD_REQUEST, "an Idempotency-Key has 1 to %d bytes",
                    IDEMPOTENCY_KEY_MAX);
    return 0;
}

json_object *front_describe_caller(const struct http_call *call)
{
    json_object *caller = json_new_object();

    json_set_text(caller, "key", call->tenant->name);
    json_set_text(caller, "key_id", call->tenant->id);
    json_set_text(caller, "peer", exchange_peer(call->x));
    return caller;
}

int front_identify(struct http_call *call, struct tenant *tenant, struct error *err)
{
    call->tenant = tenant_hold(tenant);
    return exchange_charge(call->x, account_of(tenant), call->urgent, err);
}

static int handle(struct http_call *call, char *storage, struct routing *found, struct error *err)
{
    /* Find the route first, since its front decides the format of any error. */
    const int routed = find_route(call, storage, found, err);
    if (exchange_check_head(call->x, err) < 0 || routed < 0)
        return -1;
    call->urgent = found->route->urgent ||
                   (!found->front->claims && !strcmp(exchange_method(call->x), "DELETE"));
    if (found->route->open && call->urgent)
        pacing_begin_briefly(account_of(NULL), exchange_gone(call->x));
    if (!found->route->open &&
        (authenticate(call, err) < 0 ||
         exchange_charge(call->x, account_of(call->tenant), call->urgent, err) < 0))
        return -1;
    /* E2B's API and MCP describe themselves from a policy, so they need one. */
    if (call->tenant && call->tenant->is_unrestricted &&
        (found->front != fronts[0] || !strcmp(found->route->path, "/mcp")))
        return fail(err, ERROR_FORBIDDEN, "a private server needs --policy for this route");
    const uint64_t limit = found->route->body_max;
    exchange_limit_body(call->x, limit == BODY_MAX_OF_SERVER ? service.body_max : limit);
    if (found->route->handle(call, err) < 0)
        return -1;
    return exchange_status(call->x) ? 0 : fail(err, ERROR_INTERNAL, "the route gave no answer");
}

/* Logs and counts a request. The query is left out, since it may hold a signature. */
static void log_request(const struct http_call *call, const struct route *route, int64_t began,
                        const struct error *err)
{
    const unsigned status = exchange_status(call->x);
    const char *path = exchange_path(call->x);
    char labels[256];

    snprintf(labels, sizeof(labels), "route=\"%s\",status=\"%u\"", route ? route->path : "",
             status);
    metrics_count(&requests, labels);
    if (status == 200 && route &&
        (!strcmp(route->path, "/healthz") || !strcmp(route->path, "/metrics")))
        return;
    if (share_take(account_of(call->tenant), RESOURCE_LOG, 1, &(struct error){0}) < 0)
        return;
    json_object *details = json_new_object();
    json_set(details, "method",
             json_object_new_string_len(exchange_method(call->x),
                                        (int)strnlen(exchange_method(call->x), 16)));
    json_set(details, "path", json_object_new_string_len(path, (int)strnlen(path, 256)));
    json_set_int(details, "status", status);
    json_set_int(details, "ms", (clock_now() - began) / MILLISECOND);
    json_set_text(details, "peer", exchange_peer(call->x));
    json_set_text(details, "key", call->tenant ? call->tenant->name : NULL);
    if (err)
        json_set_text(details, "error", error_code_name(err->code));
    if (err && front_status(err) == 500)
        json_set_text(details, "message", err->message);
    log_event("request", details);
}

void front_dispatch(struct exchange *x)
{
    const int64_t began = clock_now();
    SCOPED_FREE char *storage = memory_new(1, strlen(exchange_path(x)) + ROUTE_PARAMETERS_MAX);
    struct http_call call = {.x = x};
    struct routing found = {.front = fronts[0]};
    struct error err = {0};

    if (service.node)
        exchange_set_header(x, "Mayfly-Node", service.node);
    const bool failed = handle(&call, storage, &found, &err) < 0;
    if (failed && !call.tenant)
        pacing_begin_briefly(account_of(NULL), exchange_gone(x));
    if (failed && exchange_status(x))
        exchange_abort(x);
    else if (failed)
        refuse_as(found.front, x, &err);
    log_request(&call, found.route, began, failed ? &err : NULL);
    tenant_release(&call.tenant);
}

static bool can_run(const struct tenant *tenant)
{
    const struct policy *policy = tenant->policy;

    return tenant->expires > calendar_now() &&
           (policy->commands.count > 0 || policy->tools || policy->sessions_max > 0);
}

static bool several_keys_can_run(void)
{
    for (size_t i = 0, count = 0; count < 2; i++) {
        SCOPED_TENANT struct tenant *tenant = tenants_at(i);
        if (!tenant)
            return false;
        count += can_run(tenant);
    }
    return true;
}

void front_tick(void)
{
    share_tick(several_keys_can_run());
    capacity_serve();
}

struct sandbox_request front_request(const struct tenant *tenant)
{
    struct sandbox_request request = SANDBOX_REQUEST_INIT;

    request.policy = tenant_binding_policy(tenant);
    request.key_id = tenant->id;
    request.key_name = tenant->name;
    request.volume_owner = tenant_volume_owner(tenant);
    request.engine = service.engine;
    request.pull_queue = share_applies(account_of(tenant)) ? tenant->id : NULL;
    request.allow_weak_jail = service.allow_weak_jail;
    request.audit_file = service.audit_file;
    request.audit_key_file = service.audit_key_file;
    return request;
}

uint64_t front_request_memory(const struct sandbox_request *request)
{
    if (!request->policy)
        return request->vm_size.memory ?: limit_kinds[LIMIT_OF_MEMORY].usual;
    const struct tool *tool = request->tool ? policy_tool(request->policy, request->tool) : NULL;

    /* The policy will deny a request above its ceiling. Reserve nothing, so that a capacity error
     * does not hide that denial. */
    if (request->vm_size.memory > policy_ceiling(request->policy, tool, LIMIT_OF_MEMORY))
        return 0;
    return request->vm_size.memory ? request->vm_size.memory
                                   : policy_default(request->policy, tool, LIMIT_OF_MEMORY);
}

void front_provide_vm(struct sandbox *sandbox, struct reservation *reservation, int cancel,
                      struct supervisor_handle *supervisor)
{
    struct error err;
    const struct image *image;
    json_object *vm = sandbox_poolable_vm(sandbox, &image);
    int status = capacity_await(reservation, cancel, &err);

    if (status == 0 && vm && service.pool)
        pool_take_vm(service.pool, capacity_account(reservation), vm, image, supervisor);
    if (supervisor->booted && !supervisor_is_ready(supervisor))
        supervisor_destroy(supervisor);
    if (status == 0 && !supervisor->booted)
        status = capacity_await_turn(reservation, cancel, &err);
    if (status == 0) {
        usage_begin(sandbox_spec(sandbox));
        status = cgroups_assign(supervisor, sandbox_spec(sandbox), &err);
    }
    if (status < 0) {
        capacity_refund(reservation);
        sandbox_refuse(sandbox, &err);
    }
}
