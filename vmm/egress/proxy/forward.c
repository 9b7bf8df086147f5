/* Checks one HTTP request against the rules, and writes it out again for the upstream. */
#include <string.h>

#include "vmm/base/memory.h"
#include "vmm/egress/address.h"
#include "vmm/egress/proxy/session.h"
#include "vmm/egress/scrub.h"
#include "vmm/egress/url_path.h"

struct forwarding {
    struct session *session;
    struct http_message *request;
    const char *method;
    struct route route;
    const char *target; /* the path and query, as the guest wrote them */
    char *path;         /* normalised */
    struct credential credential;
    struct exchange_options options;
};

static void forwarding_free(struct forwarding *f)
{
    free(f->path);
    buffer_free(&f->credential.value);
    buffer_free(&f->options.patterns);
}

static uint16_t usual_port(const struct route *route)
{
    return route->secure ? HTTPS_PORT : HTTP_PORT;
}

static int read_target(struct forwarding *f, struct error *err)
{
    const struct session *session = f->session;
    const char *target = f->request->line.data;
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
    if (session->connected && (route->secure != session->fixed.secure ||
                               !endpoint_equals(&route->endpoint, &session->fixed.endpoint)))
        return fail(err, ERROR_DENIED, "the URL is not at the CONNECT target");
    return 0;
}

static int read_path(struct forwarding *f, struct error *err)
{
    const size_t size = strcspn(f->target, "?");

    egress_usage_describe(f->session, &f->route.endpoint, f->method, "");
    f->path = memory_new(1, size + 2);
    if (strpbrk(f->target, "#\t") ||
        !url_path_normalise(size ? f->target : "/", MAX(size, 1), f->path))
        return fail(err, ERROR_BAD_HTTP, "the path has a bad escape or character");
    egress_usage_describe(f->session, &f->route.endpoint, f->method, f->path);
    return 0;
}

static int check_host(const struct forwarding *f, struct error *err)
{
    const char *host = http_field(f->request, "Host");
    struct endpoint named;

    if (!host && !http_is_1_1(f->request))
        return 0;
    if (!host || http_count(f->request, "Host") != 1)
        return fail(err, ERROR_BAD_HTTP, "a request has one Host header");
    if (!endpoint_parse(host, strlen(host), f->route.endpoint.port, &named) ||
        !endpoint_equals(&named, &f->route.endpoint))
        return fail(err, ERROR_DENIED, "the Host header is not the request's target");
    return 0;
}

static int decide(struct forwarding *f, struct error *err)
{
    json_object *plan = f->session->plan;
    const char *reason;
    const ssize_t index = plan_match(plan, &f->route.endpoint, f->method, f->path, &reason);

    if (index < 0)
        return fail(err, ERROR_DENIED, "%s", reason);
    f->route.rule = (size_t)index;
    json_object *rule = plan_rule(plan, f->route.rule);
    if (!json_get_text(rule, "address") && address_is_plainly_private(f->route.endpoint.host))
        return fail(err, ERROR_DENIED, REASON_PRIVATE);
    if (json_get_text(rule, "secret") && !f->route.secure)
        return fail(err, ERROR_DENIED, "the rule has a secret, which is sent only over https");
    if (json_get_text(rule, "secret") && f->request->parser.method == HTTP_TRACE)
        return fail(err, ERROR_DENIED, "the rule has a secret, which TRACE would send back");
    return egress_usage_allow(f->session, f->route.rule, true, err);
}

/* The normalised path is sent only if the rule has paths. Otherwise the guest's spelling is kept,
 * since signed URLs depend on it. */
static void write_request_line(const struct forwarding *f, struct buffer *head)
{
    const struct endpoint_text host = endpoint_format(&f->route.endpoint, usual_port(&f->route));
    const bool normalised =
        *f->target != '/' ||
        json_get(plan_rule(f->session->plan, f->route.rule), "paths", json_type_array);
    const bool proxied = f->session->proxied;

    buffer_printf(head, "%s %s%s%s%s HTTP/1.1\r\nHost: %s\r\n", f->method, proxied ? "http://" : "",
                  proxied ? host.text : "", normalised ? f->path : "",
                  normalised ? strchrnul(f->target, '?') : f->target, host.text);
}

/* Writes the Range header, widened by the scrub margin. Azure Storage prefers its own X-MS-Range,
 * so that is used if present. Returns whether the guest's range headers must be dropped. A range
 * that cannot be widened is dropped with no replacement. */
static bool write_range(struct forwarding *f, struct buffer *head)
{
    const char *name = http_field(f->request, "X-MS-Range") ? "X-MS-Range" : "Range";
    const char *asked = http_field(f->request, name);
    char wider[BYTE_RANGE_TEXT_SIZE];

    f->options.range.margin = scrub_margin(&f->options.patterns);
    if (!asked || f->request->parser.method != HTTP_GET || strncasecmp(asked, "bytes", 5) != 0)
        return false;
    if (byte_range_widen(&f->options.range, asked, wider))
        buffer_printf(head, "%s: %s\r\n", name, wider);
    return true;
}

static void write_fields(struct forwarding *f, struct buffer *head)
{
    /* Some servers take these in place of the method, path or host. */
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
    const char *dropped[ARRAY_LEN(overrides) + 6];
    const bool inspects = rule_inspects(plan_rule(f->session->plan, f->route.rule));
    size_t count = inspects ? ARRAY_LEN(overrides) : 0;
    const struct buffer *proxy_auth = &f->session->proxy_credentials;
    const bool scrubs = f->options.patterns.size > 0;
    const bool ranged = scrubs && write_range(f, head);

    memcpy(dropped, overrides, sizeof(overrides));
    if (ranged) {
        dropped[count++] = "Range";
        dropped[count++] = "X-MS-Range";
    }
    if (scrubs) {
        dropped[count++] = "Accept-Encoding";
        dropped[count++] = "Sec-WebSocket-Extensions";
    }
    dropped[count++] = f->credential.header;
    dropped[count] = NULL;
    http_copy_fields(f->request, dropped, head);
    if (scrubs)
        buffer_printf(head, "Accept-Encoding: identity\r\n");
    if (proxy_auth->size)
        buffer_printf(head, "Proxy-Authorization: Basic %s\r\n", proxy_auth->data);
    if (f->options.upgrades)
        buffer_printf(head, "Connection: Upgrade\r\nUpgrade: websocket\r\n");
    if (f->credential.header)
        buffer_printf(head, "%s: %s\r\n", f->credential.header, f->credential.value.data);
}

static int prepare_exchange(struct forwarding *f, struct error *err)
{
    struct session *session = f->session;
    const struct http_message *request = f->request;
    const char *upgrade = http_field(request, "Upgrade");
    const bool plain = !f->route.secure && !session->connected;
    const int reused =
        upstream_open(session, &f->route, plain ? GATEWAY_DIAL_HTTP : GATEWAY_DIAL, err);

    if (reused < 0 || credential_make(session, &f->route, request, &f->credential, err) < 0)
        return -1;
    f->options.reused = reused;
    f->options.upgrades = request->parser.method == HTTP_GET && !request->has_body && upgrade &&
                          !strcasecmp(upgrade, "websocket");
    if (session->proxy_credentials.size)
        scrub_add(&f->options.patterns, session->proxy_credentials.data);
    return credential_watch(session, &f->route.endpoint, &f->options, err);
}

int forward_request(struct session *session, struct http_message *request, struct error *err)
{
    SCOPED(forwarding_free)
    struct forwarding f = {session, request, .method = http_method_str(request->parser.method)};
    SCOPED_BUFFER struct buffer head = {0};

    if (read_target(&f, err) < 0 || read_path(&f, err) < 0 || check_host(&f, err) < 0 ||
        decide(&f, err) < 0 || prepare_exchange(&f, err) < 0)
        return -1;
    write_request_line(&f, &head);
    write_fields(&f, &head);
    http_end_head(&head, request->chunked, request->length);
    if (egress_usage_charge(session, head.size, 0, err) < 0)
        return -1;
    fifo_append(&session->upstream.out, head.data, head.size);
    return exchange_run(session, request, &f.options, err);
}
