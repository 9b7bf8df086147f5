#include "vmm/server/ports/heads.h"

#include <ctype.h>
#include <string.h>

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

static void write_host(struct buffer *head, const struct port_target *target, const char *mask)
{
    mask = mask ? mask : *target->host ? target->host : "localhost:${PORT}";
    const char *variable = strstr(mask, "${PORT}");

    if (variable)
        buffer_printf(head, "Host: %.*s%u%s\r\n", (int)(variable - mask), mask, target->port,
                      variable + strlen("${PORT}"));
    else
        buffer_printf(head, "Host: %s\r\n", mask);
    if (*target->host)
        buffer_printf(head, "X-Forwarded-Host: %s\r\n", target->host);
    buffer_printf(head, "X-Forwarded-Proto: %s\r\n", target->is_https ? "https" : "http");
}

static void write_field(struct buffer *head, const struct port_tokens *tokens, const char *name,
                        const char *value)
{
    SCOPED_BUFFER struct buffer cookies = {0};

    if (!strcasecmp(name, "Cookie")) {
        port_strip_cookies(&cookies, value);
        value = cookies.data;
    }
    if (value && !is_listed(hop_by_hop, name) && !is_listed(not_for_guest, name) &&
        !port_head_is_private(tokens, name, value))
        buffer_printf(head, "%s: %s\r\n", name, value);
}

int heads_write_request(const struct exchange *x, const struct port_target *target,
                        const struct port_tokens *tokens, const char *mask, struct buffer *head,
                        struct error *err)
{
    const char *path = exchange_target(x);
    const char *coding = exchange_header(x, "Transfer-Encoding");

    if (!is_word(exchange_method(x)) || !strcmp(exchange_method(x), "CONNECT") || *path != '/' ||
        has_control(path) || strpbrk(path, " \t") || (coding && strcasecmp(coding, "chunked") != 0))
        return fail(err, ERROR_BAD_REQUEST,
                    "the request's method, target or Transfer-Encoding cannot be forwarded");
    buffer_printf(head, "%s ", exchange_method(x));
    port_strip_target(head, path);
    buffer_printf(head, " HTTP/1.1\r\n");
    write_host(head, target, mask);
    for (struct field_cursor at = {0}; next_field(exchange_fields(x), &at);) {
        if (!is_word(at.name) || has_control(at.value))
            return fail(err, ERROR_BAD_REQUEST, "a header has a character that it may not have");
        write_field(head, tokens, at.name, at.value);
    }
    buffer_printf(head, "Connection: %s\r\n",
                  heads_want_websocket(x) ? "Upgrade\r\nUpgrade: websocket" : "close");
    /* By another spelling of its name, the argument would have been accepted and not removed. */
    if (port_head_is_private(tokens, "", head->data))
        return fail(err, ERROR_BAD_REQUEST,
                    "the sandbox's token would reach the guest: in an address, give it only as "
                    "?" PORT_TOKEN_NAME "=TOKEN");
    http_end_head(head, coding,
                  exchange_header(x, "Content-Length") ? exchange_body_size(x) : HTTP_NO_LENGTH);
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
    for (struct field_cursor at = {0}; next_field(&response->fields, &at);) {
        if (is_listed(hop_by_hop, at.name) || is_listed(not_from_guest, at.name) ||
            (!*target->host && is_listed(not_on_api_origin, at.name)))
            continue;
        if (!strcasecmp(at.name, "Set-Cookie"))
            pass_cookie(x, at.value);
        else
            exchange_pass_header(x, at.name, at.value);
    }
    /* No link or form can set the headers that lead here. If a browser shows this all the same, it
     * has an origin of its own, and runs nothing. */
    if (!*target->host)
        exchange_pass_header(x, "Content-Security-Policy", "sandbox; default-src 'none'");
    else
        exchange_omit_api_headers(x);
    return 0;
}
