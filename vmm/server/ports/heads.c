#include "vmm/server/ports/heads.h"

#include <ctype.h>
#include <string.h>

#include "vmm/base/memory.h"

/* In these lists a name that ends in '-' stands for all that begin so. */

/* These describe one connection, or its framing. */
static const char *const hop_by_hop[] = {
    "Connection", "Content-Length",    "HTTP2-Settings", "Keep-Alive", "Proxy-", "TE",
    "Trailer",    "Transfer-Encoding", "Upgrade",        "Mayfly-",    NULL};
static const char *const not_for_guest[] = {
    "E2b-", "X-Access-Token", "Expect", "Host", "X-Forwarded-Host", "X-Forwarded-Proto", NULL};
/* A proxy in front of the server would obey these, or a browser would for other hosts too. */
static const char *const not_from_guest[] = {"X-Accel-", "X-Sendfile", "Alt-Svc", "Clear-Site-Data",
                                             NULL};
/* On the API's origin, also those that a browser or a cache would remember for it. */
static const char *const not_on_api_origin[] = {"Access-Control-",
                                                "Cache-Control",
                                                "CDN-Cache-Control",
                                                "Content-Security-Policy",
                                                "NEL",
                                                "Report-To",
                                                "Reporting-Endpoints",
                                                "Service-Worker-Allowed",
                                                "Set-Cookie",
                                                "Strict-Transport-Security",
                                                "Surrogate-Control",
                                                "X-Content-Type-Options",
                                                NULL};

static bool is_listed(const char *const *list, const char *name)
{
    for (; *list; list++) {
        const size_t length = strlen(*list);

        if (!strncasecmp(*list, name, length) && (!name[length] || (*list)[length - 1] == '-'))
            return true;
    }
    return false;
}

static bool is_word(const char *text)
{
    const char *at = text;

    while (isalnum((unsigned char)*at) || (*at && strchr("!#$%&'*+-.^_`|~", *at)))
        at++;
    return at > text && !*at;
}

static bool has_control(const char *text)
{
    while (*text && (!iscntrl((unsigned char)*text) || *text == '\t'))
        text++;
    return *text;
}

bool heads_want_websocket(const struct exchange *x)
{
    const char *upgrade = exchange_header(x, "Upgrade");

    return upgrade && !strcasecmp(upgrade, "websocket") && !strcmp(exchange_method(x), "GET") &&
           exchange_body_size(x) == 0;
}

static void add_host(struct buffer *fields, const struct port_target *target, const char *mask)
{
    mask = mask ? mask : *target->host ? target->host : "localhost:${PORT}";
    const char *variable = strstr(mask, "${PORT}");
    SCOPED_FREE char *host = variable ? text_format("%.*s%u%s", (int)(variable - mask), mask,
                                                    target->port, variable + strlen("${PORT}"))
                                      : text_copy(mask);

    http_add(fields, "Host", host);
    if (*target->host)
        http_add(fields, "X-Forwarded-Host", target->host);
    http_add(fields, "X-Forwarded-Proto", target->is_https ? "https" : "http");
}

static void add_field(struct buffer *fields, const struct port_tokens *tokens, const char *name,
                      const char *value)
{
    SCOPED_BUFFER struct buffer cookies = {0};

    if (!strcasecmp(name, "Cookie")) {
        port_strip_cookies(&cookies, value);
        value = cookies.data;
    }
    if (value && !is_listed(hop_by_hop, name) && !is_listed(not_for_guest, name) &&
        !port_head_is_private(tokens, name, value))
        http_add(fields, name, value);
}

static int read_line(const struct exchange *x, const struct port_tokens *tokens,
                     struct http_message *head, struct error *err)
{
    const char *method = exchange_method(x);
    const char *target = exchange_target(x);

    if (!is_word(method) || strlen(method) > HTTP_METHOD_MAX || !strcmp(method, "CONNECT") ||
        *target != '/' || has_control(target) || strpbrk(target, " \t"))
        return fail(err, ERROR_BAD_REQUEST, "the request's method or target cannot be forwarded");
    memcpy(head->method, method, strlen(method) + 1);
    port_strip_target(&head->line, target);
    /* Under another spelling of its name, the argument is accepted but not removed. */
    if (port_head_is_private(tokens, "", head->line.data))
        return fail(err, ERROR_BAD_REQUEST,
                    "the sandbox's token would reach the guest: in an address, give it only as "
                    "?" PORT_TOKEN_NAME "=TOKEN");
    return 0;
}

int heads_write_request(const struct exchange *x, const struct port_target *target,
                        const struct port_tokens *tokens, const char *mask, struct fifo *out,
                        struct error *err)
{
    const char *coding = exchange_header(x, "Transfer-Encoding");
    SCOPED_HTTP struct http_message head = {
        .length = exchange_header(x, "Content-Length") ? exchange_body_size(x) : HTTP_NO_LENGTH};

    if (coding && strcasecmp(coding, "chunked") != 0)
        return fail(err, ERROR_BAD_REQUEST, "the only Transfer-Encoding that is read is chunked");
    if (read_line(x, tokens, &head, err) < 0)
        return -1;
    add_host(&head.fields, target, mask);
    for (const char *name = NULL; (name = http_next(exchange_fields(x), name));) {
        if (!is_word(name) || has_control(http_value(name)))
            return fail(err, ERROR_BAD_REQUEST, "a header has a character that it may not have");
        add_field(&head.fields, tokens, name, http_value(name));
    }
    http_add(&head.fields, "Connection", heads_want_websocket(x) ? "Upgrade" : "close");
    if (heads_want_websocket(x))
        http_add(&head.fields, "Upgrade", "websocket");
    http_put_head(out, &head, coding);
    return 0;
}

bool heads_have_credential(const struct exchange *x, const struct port_tokens *tokens)
{
    for (const char *name = NULL; (name = http_next(exchange_fields(x), name));) {
        if (strcasecmp(name, "Cookie") != 0 && port_head_is_private(tokens, name, http_value(name)))
            return true;
    }
    return false;
}

/* Clients differ over backslashes, tabs and what comes before a scheme, so those never count. */
static bool stays_at_port(const struct port_target *target, const char *location)
{
    const char *scheme = target->is_https ? "https:" : "http:";
    const unsigned char first = (unsigned char)*location;

    if (!strncasecmp(location, scheme, strlen(scheme)))
        return port_url_is_own(target, location + strlen(scheme));
    if (!strncmp(location, "//", 2))
        return port_url_is_own(target, location);
    if (first == '/')
        return !location[1] || (isgraph((unsigned char)location[1]) && location[1] != '\\') ||
               (unsigned char)location[1] > 127;
    return (isalnum(first) || strchr(".?#_~-", first)) &&
           location[strcspn(location, ":/?#")] != ':';
}

int heads_check_redirect(const struct port_target *target, const struct http_message *response,
                         struct error *err)
{
    for (const char *name = NULL;
         response->status / 100 == 3 && (name = http_next(&response->fields, name));) {
        /* Python's urllib follows URI too. */
        if (strcasecmp(name, "Location") != 0 && strcasecmp(name, "URI") != 0)
            continue;
        /* Clients join repeated headers, which can make another host's address of them. */
        if (http_count(response, name) > 1)
            return fail(err, ERROR_BAD_HTTP, "it redirects with more than one %s header", name);
        if (!stays_at_port(target, http_value(name)))
            return fail(err, ERROR_BAD_HTTP,
                        "it redirects to another host, which would get the token or key in the "
                        "request's headers: give the token as ?" PORT_TOKEN_NAME "=TOKEN instead");
    }
    return 0;
}

/* Without its Domain a cookie is for this host alone, and not for other sandboxes or the API. */
static void pass_cookie(struct exchange *x, const char *value)
{
    SCOPED_BUFFER struct buffer kept = {0};

    if (strstr(value, PORT_TOKEN_NAME))
        return;
    for (const char *part = value, *end; *part; part = end) {
        const char *name = part + strspn(part, "; \t");

        end = strchrnul(part + 1, ';');
        if (part == value || strncasecmp(name, "Domain", strlen("Domain")) != 0)
            buffer_append(&kept, part, (size_t)(end - part));
    }
    if (kept.data)
        exchange_pass_header(x, "Set-Cookie", kept.data);
}

int heads_pass_response(struct exchange *x, const struct port_target *target,
                        const struct http_message *response, struct error *err)
{
    if (response->fields.size > RESPONSE_FIELDS_MAX)
        return fail(err, ERROR_BAD_HTTP, "its headers are over 32K");
    for (const char *name = NULL; (name = http_next(&response->fields, name));) {
        if (is_listed(hop_by_hop, name) || is_listed(not_from_guest, name) ||
            (!*target->host && is_listed(not_on_api_origin, name)))
            continue;
        if (!strcasecmp(name, "Set-Cookie"))
            pass_cookie(x, http_value(name));
        else
            exchange_pass_header(x, name, http_value(name));
    }
    /* No link or form can set the headers that lead here. If a browser shows this all the same, it
     * has an origin of its own, and runs nothing. */
    if (!*target->host)
        exchange_pass_header(x, "Content-Security-Policy", "sandbox; default-src 'none'");
    else
        exchange_omit_api_headers(x);
    return 0;
}
