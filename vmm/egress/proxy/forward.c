/* Checks one HTTP request against the rules, and writes it out again for the upstream. */
#include <string.h>

#include "vmm/base/memory.h"
#include "vmm/egress/address.h"
#include "vmm/egress/proxy/exchange.h"
#include "vmm/egress/scrub.h"
#include "vmm/egress/url_path.h"

struct forwarding {
    struct session *session;
    const struct http_message *request;
    struct usage *usage;
    struct route route;
    const char *target; /* the path and query, as the guest wrote them */
    char *path;         /* normalised */
};

static void forwarding_free(struct forwarding *f)
{
    free(f->path);
}

static uint16_t usual_port(const struct route *route)
{
    return route->secure ? HTTPS_PORT : HTTP_PORT;
}

/* HTTP's methods are case-sensitive, but some servers are not. They must not disagree with the
 * broker about these two, which change what the following bytes mean. */
static int check_method(const struct http_message *request, struct error *err)
{
    if (!strcasecmp(request->method, "CONNECT"))
        return fail(err, ERROR_BAD_HTTP, "CONNECT cannot be nested");
    if (!strcasecmp(request->method, "HEAD") && !http_is_method(request, "HEAD"))
        return fail(err, ERROR_BAD_HTTP, "the method is ambiguous: write HEAD in upper case");
    return 0;
}

static int read_target(struct forwarding *f, struct error *err)
{
    const struct session *session = f->session;
    const char *target = f->request->line.size ? f->request->line.data : "";
    struct route *route = &f->route;

    f->target = target;
    *route = session->fixed;
    if (session->connected && *target == '/')
        return 0;
    route->secure = !strncasecmp(target, "https://", 8);
    if (!route->secure && strncasecmp(target, "http://", 7) != 0)
        return fail(err, ERROR_BAD_HTTP, "a request to a proxy names a whole http or https URL");
    const char *authority = strchr(target, '/') + 2;
    f->target = authority + strcspn(authority, "/?");
    if (!endpoint_parse(authority, (size_t)(f->target - authority), usual_port(route),
                        &route->endpoint))
        return fail(err, ERROR_BAD_HTTP, "the URL does not name a host and port");
    guest_port_resolve(session->plan, &route->endpoint);
    if (session->connected && (route->secure != session->fixed.secure ||
                               !endpoint_equals(&route->endpoint, &session->fixed.endpoint)))
        return fail(err, ERROR_DENIED, "the URL is not at the CONNECT target");
    return 0;
}

static int read_path(struct forwarding *f, struct error *err)
{
    const size_t size = strcspn(f->target, "?");

    egress_usage_describe(f->usage, &f->route.endpoint, f->request->method, "");
    f->path = memory_new(1, size + 2);
    if (strpbrk(f->target, "#\t") ||
        !url_path_normalise(size ? f->target : "/", MAX(size, 1), f->path))
        return fail(err, ERROR_BAD_HTTP, "the path has a '#' or a tab");
    egress_usage_describe(f->usage, &f->route.endpoint, f->request->method, f->path);
    return 0;
}

static int check_host(const struct forwarding *f, struct error *err)
{
    const char *host = http_field(f->request, "Host");
    struct endpoint named;

    if (!host && f->request->is_1_0)
        return 0;
    if (!host || http_count(f->request, "Host") != 1)
        return fail(err, ERROR_BAD_HTTP, "a request has one Host header");
    if (endpoint_parse(host, strlen(host), f->route.endpoint.port, &named) &&
        endpoint_equals(&named, &f->route.endpoint))
        return 0;
    if (!guest_port_names(f->session->plan, &f->route.endpoint, host))
        return fail(err, ERROR_DENIED, "the Host header is not the request's target");
    return 0;
}

/* Says why a path that one of the host's patterns spells out does not match it, or returns NULL. */
static const char *find_ambiguity(const struct forwarding *f)
{
    const char *found = NULL;
    json_object *rule;

    for (size_t i = 0; !found && (rule = plan_rule(f->session->plan, i)); i++) {
        json_object *lists = json_get(rule, "paths", json_type_array);
        for (size_t j = 0; j < json_length(lists) && rule_covers(rule, &f->route.endpoint); j++) {
            json_object *list = json_object_array_get_idx(lists, j);
            for (size_t k = 0; !found && k < json_length(list); k++)
                found = url_path_ambiguity(json_text(json_object_array_get_idx(list, k)), f->path);
        }
    }
    return found;
}

/* An earlier rule may keep the secret from a path. Another spelling must not get round it. */
static bool evades_earlier_rule(const struct forwarding *f, const char *secret)
{
    json_object *plan = f->session->plan;
    SCOPED_FREE char *simple = url_path_simplify(f->path);
    const char *reason;
    const ssize_t index = plan_match(plan, &f->route.endpoint, f->request->method, simple, &reason);

    if (index < 0 || (size_t)index >= f->route.rule)
        return false;
    const char *earlier = json_get_text(plan_rule(plan, (size_t)index), "secret");
    return !earlier || strcmp(earlier, secret) != 0;
}

/* The checks for a rule that has a secret. */
static int check_secret_use(const struct forwarding *f, json_object *rule, struct error *err)
{
    if (!f->route.secure)
        return fail(err, ERROR_DENIED, "the rule has a secret, which is sent only over https");
    if (!strcasecmp(f->request->method, "TRACE"))
        return fail(err, ERROR_DENIED, "the rule has a secret, which TRACE would send back");
    if (evades_earlier_rule(f, json_get_text(rule, "secret")))
        return fail(err, ERROR_DENIED, "the path is ambiguous: decoded, it is an earlier rule's");
    if (json_get(rule, "paths", json_type_array) && http_field(f->request, "X-Amz-Copy-Source"))
        return fail(err, ERROR_DENIED, "the rule has paths, and X-Amz-Copy-Source names another");
    return 0;
}

static int decide(struct forwarding *f, struct error *err)
{
    json_object *plan = f->session->plan;
    const char *reason;
    const ssize_t index =
        plan_match(plan, &f->route.endpoint, f->request->method, f->path, &reason);

    if (index < 0) {
        const char *ambiguity = find_ambiguity(f);
        return ambiguity ? fail(err, ERROR_DENIED, "the path is ambiguous: %s", ambiguity)
                         : fail(err, ERROR_DENIED, "%s", reason);
    }
    f->route.rule = (size_t)index;
    json_object *rule = plan_rule(plan, f->route.rule);
    if (!json_get_text(rule, "address") && address_is_plainly_private(f->route.endpoint.host))
        return fail(err, ERROR_DENIED, REASON_PRIVATE);
    /* A guest may speak plain HTTP to its own port, though the upstream needs TLS. */
    if (!f->route.secure && (json_get_text(rule, "secret") || f->route.endpoint.port == HTTPS_PORT))
        f->route.secure = guest_port_exists(plan, &f->route.endpoint);
    if (json_get_text(rule, "secret") && check_secret_use(f, rule, err) < 0)
        return -1;
    return egress_usage_allow(f->usage, f->route.rule, true, err);
}

/* The normalised path is sent only if the rule has paths. Otherwise the guest's spelling is kept,
 * since signed URLs depend on it. */
static void write_target(const struct forwarding *f, bool proxied, struct http_message *head)
{
    const struct endpoint_text host = endpoint_format(&f->route.endpoint, usual_port(&f->route));
    const bool normalised =
        *f->target != '/' ||
        json_get(plan_rule(f->session->plan, f->route.rule), "paths", json_type_array);

    buffer_printf(&head->line, "%s%s%s%s", proxied ? "http://" : "", proxied ? host.text : "",
                  normalised ? f->path : "", normalised ? strchrnul(f->target, '?') : f->target);
    http_add(&head->fields, "Host", host.text);
}

/* Some servers take these in place of the method, path or host. */
static void drop_overrides(struct buffer *fields)
{
    static const char *const overrides[] = {"X-HTTP-Method-Override",
                                            "X-HTTP-Method",
                                            "X-Method-Override",
                                            "X-Original-Method",
                                            "X-Forwarded-Method",
                                            "X-Original-URL",
                                            "X-Original-URI",
                                            "X-Rewrite-URL",
                                            "X-Forwarded-URI",
                                            "X-Forwarded-Host",
                                            "X-Host",
                                            "Forwarded"};

    for (size_t i = 0; i < ARRAY_LEN(overrides); i++)
        http_remove(fields, overrides[i]);
}

static void write_head(const struct forwarding *f, struct exchange *x)
{
    const struct http_message *request = f->request;
    struct http_message *head = &x->forwarded;
    const char *accepted = http_field(request, "TE");

    memcpy(head->method, request->method, sizeof(head->method));
    head->has_body = request->has_body;
    head->length = request->length;
    /* HTTP/2 needs no length for an empty body, but many HTTP/1 servers do. */
    if (!head->has_body && x->guest.http2 &&
        (http_is_method(head, "POST") || http_is_method(head, "PUT")))
        head->length = 0;
    write_target(f, x->connection->proxied, head);
    http_copy_fields(&request->fields, &head->fields);
    if (rule_inspects(plan_rule(f->session->plan, f->route.rule)))
        drop_overrides(&head->fields);
    if (x->upgrades) {
        http_add(&head->fields, "Connection", "Upgrade");
        http_add(&head->fields, "Upgrade", "websocket");
    } else if (accepted && strcasestr(accepted, "trailers")) {
        http_add(&head->fields, "Connection", "TE");
        http_add(&head->fields, "TE", "trailers");
    }
}

/* Widens the Range header by the scrub margin. Azure Storage prefers its own X-MS-Range, so that is
 * used if present. A range that cannot be widened is dropped. */
static void widen_range(struct exchange *x)
{
    const char *name = http_field(&x->request, "X-MS-Range") ? "X-MS-Range" : "Range";
    const char *asked = http_field(&x->request, name);
    struct buffer *fields = &x->forwarded.fields;
    char wider[BYTE_RANGE_TEXT_SIZE];

    x->range.margin = scrub_margin(&x->masks.patterns);
    if (!asked || !http_is_method(&x->request, "GET") || strncasecmp(asked, "bytes", 5) != 0)
        return;
    http_remove(fields, "Range");
    http_remove(fields, "X-MS-Range");
    if (byte_range_widen(&x->range, asked, wider))
        http_add(fields, name, wider);
}

/* S3's transfer managers download an object in the parts that it was uploaded in. Such a range
 * cannot be widened, but the request does not choose its ends. */
static bool asks_for_part(const struct exchange *x)
{
    const char *query = strchrnul(x->forwarded.line.data, '?');

    return x->signer && !strcmp(x->signer->service, "s3") && !http_field(&x->request, "Range") &&
           !http_field(&x->request, "X-MS-Range") &&
           (strstr(query, "?partNumber=") == query || strstr(query, "&partNumber="));
}

/* Asks for a response in which a secret can be found. */
static void prepare_masking(struct exchange *x)
{
    static const char *const of_messages[] = {"grpc-accept-encoding", "connect-accept-encoding"};
    struct buffer *fields = &x->forwarded.fields;

    widen_range(x);
    x->asks_for_part = asks_for_part(x);
    http_remove(fields, "Sec-WebSocket-Extensions");
    http_set(fields, "Accept-Encoding", "identity");
    for (size_t i = 0; i < ARRAY_LEN(of_messages); i++) {
        if (http_field(&x->request, of_messages[i]))
            http_set(fields, of_messages[i], "identity");
    }
}

static int add_credentials(const struct forwarding *f, struct exchange *x, struct error *err)
{
    const struct buffer *for_proxy = &x->connection->proxy_credentials;

    if (for_proxy->size) {
        SCOPED_FREE char *value = text_format("Basic %s", for_proxy->data);
        http_add(&x->forwarded.fields, "Proxy-Authorization", value);
        scrub_add(&x->masks.patterns, for_proxy->data);
    }
    if (credential_apply(f->session, &f->route, &x->forwarded, &x->masks, &x->signer, err) < 0)
        return -1;
    return credential_watch(f->session, &f->route.endpoint, &x->masks, err);
}

int forward_prepare(struct exchange *x, struct error *err)
{
    const struct http_message *request = &x->request;
    SCOPED(forwarding_free) struct forwarding f = {x->session, request, .usage = &x->usage};
    const char *upgrade = http_field(request, "Upgrade");

    if (check_method(request, err) < 0 || read_target(&f, err) < 0 || read_path(&f, err) < 0 ||
        check_host(&f, err) < 0 || decide(&f, err) < 0)
        return -1;
    x->upgrades = http_is_method(request, "GET") && !request->has_body && upgrade &&
                  !strcasecmp(upgrade, "websocket");
    x->connection = upstream_open(
        x->session, &f.route, x->upgrades ? UPSTREAM_WEBSOCKET : UPSTREAM_REQUEST, f.usage, err);
    if (!x->connection)
        return -1;
    x->upstream.socket = &x->connection->socket;
    x->upstream.http2 = x->connection->http2 ? http2_add_stream(x->connection->http2) : NULL;
    write_head(&f, x);
    if (add_credentials(&f, x, err) < 0)
        return -1;
    if (x->masks.patterns.size > 0)
        prepare_masking(x);
    return 0;
}
