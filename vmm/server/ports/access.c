#include "vmm/server/ports/access.h"

#include <openssl/crypto.h>
#include <string.h>

#include "vmm/base/memory.h"
#include "vmm/policy/ports.h"
#include "vmm/sandbox/publish.h"
#include "vmm/sandbox/spec.h"

#define PAIR_START PORT_TOKEN_NAME "="
#define MASK_SIZE_MAX 255

int port_tokens_of(const struct session *session, uint16_t port, struct port_tokens *tokens,
                   struct error *err)
{
    tokens->access = json_get_text(session->index, "access_token");
    tokens->traffic = json_get_text(session->index, "traffic_token");
    if (!tokens->access || !tokens->traffic)
        return fail_no_sandbox(session->entry.id, err);
    /* The secret comes last, so that one port's token cannot be extended into another's. */
    SCOPED_FREE char *text = text_format("port:%u:%s", port, tokens->traffic);
    tokens->own = sha256_of(text, strlen(text));
    return 0;
}

bool port_is_open(const struct session *session, const struct policy *policy, uint16_t port)
{
    return port_is_granted(&policy->ports.allow, port) &&
           spec_grants_port(session->entry.spec, port);
}

bool port_is_public(const struct session *session, const struct policy *policy, uint16_t port,
                    json_object *config)
{
    return port_is_open(session, policy, port) && policy->ports.is_public &&
           json_get_flag(spec_part(session->entry.spec, "ports"), "public") &&
           !json_get_flag(config, "private_ports");
}

static bool equals(const char *given, size_t size, const char *token)
{
    return size == strlen(token) && !CRYPTO_memcmp(given, token, size);
}

static bool is_token(const struct port_tokens *tokens, const char *given)
{
    const size_t size = given ? strlen(given) : 0;

    return equals(given, size, tokens->own.hex) || equals(given, size, tokens->traffic) ||
           equals(given, size, tokens->access);
}

/* Finds the next item of a list that `separator` divides. Returns its size, and moves *rest past
 * it. */
static size_t next_item(const char **rest, const char **item, char separator)
{
    *item = *rest + strspn(*rest, " \t");
    const char *end = strchrnul(*item, separator);

    *rest = *end ? end + 1 : end;
    return (size_t)(end - *item);
}

static bool is_ours(const char *item)
{
    return !strncmp(item, PAIR_START, strlen(PAIR_START));
}

/* Every cookie of the name is tried, since a page of another sandbox can add one. */
static bool has_cookie(const char *cookies, const struct port_tokens *tokens)
{
    const size_t skipped = strlen(PAIR_START);

    for (const char *item; cookies && *cookies;) {
        const size_t size = next_item(&cookies, &item, ';');

        if (is_ours(item) && equals(item + skipped, size - skipped, tokens->own.hex))
            return true;
    }
    return false;
}

static bool header_is(const struct exchange *x, const char *name, const char *value)
{
    const char *given = exchange_header(x, name);

    return given && !strcasecmp(given, value);
}

/* A browser adds the cookie whichever page makes the request, and that may be another guest's. Such
 * a page may only link to this one, or frame it. */
static bool is_from_other_page(const struct exchange *x, const struct port_target *target)
{
    const char *origin = exchange_header(x, "Origin");
    const char *referrer = exchange_header(x, "Referer");
    const char *accept = exchange_header(x, "Accept");

    if (header_is(x, "Sec-Fetch-Site", "same-origin"))
        return false;
    if (origin)
        return !port_url_is_own(target, strstr(origin, "//") ?: "");
    if (exchange_header(x, "Sec-Fetch-Site"))
        return !header_is(x, "Sec-Fetch-Mode", "navigate");
    /* Browsers send those headers only over HTTPS and to localhost. */
    return referrer && !port_url_is_own(target, strstr(referrer, "//") ?: "") &&
           !(accept && strstr(accept, "text/html"));
}

int port_access_check(const struct exchange *x, const struct port_target *target,
                      const struct port_tokens *tokens, struct error *err)
{
    const bool by_cookie = *target->host && has_cookie(exchange_header(x, "Cookie"), tokens);

    /* It would see the address of each later visit, and so a token in a link. */
    if (exchange_header(x, "Service-Worker"))
        return fail(err, ERROR_FORBIDDEN, "only a public port may serve a service worker");
    if (is_token(tokens, exchange_header(x, "E2B-Traffic-Access-Token")) ||
        is_token(tokens, exchange_header(x, "X-Access-Token")) ||
        is_token(tokens, exchange_query(x, PORT_TOKEN_NAME)) ||
        (by_cookie && !is_from_other_page(x, target)))
        return 0;
    if (by_cookie)
        return fail(err, ERROR_FORBIDDEN, "a port's cookie counts only for that port's own pages");
    return fail(err, ERROR_FORBIDDEN,
                "this port needs the sandbox's token: in the header E2B-Traffic-Access-Token, or "
                "in a browser as ?" PAIR_START "TOKEN");
}

static void strip_list(struct buffer *out, const char *list, const char *first,
                       const char *separator)
{
    for (const char *item; *list;) {
        const size_t size = next_item(&list, &item, *separator);

        if (is_ours(item))
            continue;
        buffer_printf(out, "%s%.*s", first, (int)size, item);
        first = separator;
    }
}

void port_strip_target(struct buffer *out, const char *target)
{
    const char *query = strchr(target, '?');

    if (!query || !strstr(query, PAIR_START)) {
        buffer_append(out, target, strlen(target));
        return;
    }
    buffer_append(out, target, (size_t)(query - target));
    strip_list(out, query + 1, "?", "&");
}

void port_strip_cookies(struct buffer *out, const char *cookies)
{
    strip_list(out, cookies, "", "; ");
}

/* Over HTTPS the cookie also works in a frame of another site, as a preview pane is. */
bool port_access_redirect(struct exchange *x, const struct port_target *target,
                          const struct port_tokens *tokens)
{
    const char *accept = exchange_header(x, "Accept");
    SCOPED_BUFFER struct buffer location = {0};

    if (!*target->host || strcmp(exchange_method(x), "GET") != 0 ||
        !is_token(tokens, exchange_query(x, PORT_TOKEN_NAME)) ||
        !(header_is(x, "Sec-Fetch-Mode", "navigate") || (accept && strstr(accept, "text/html"))))
        return false;
    SCOPED_FREE char *cookie =
        text_format(PAIR_START "%s; Path=/; HttpOnly; SameSite=%s", tokens->own.hex,
                    target->is_https ? "None; Secure; Partitioned" : "Lax");
    /* It names the host, or a path that began with two slashes would. */
    buffer_printf(&location, "//%s", target->host);
    port_strip_target(&location, exchange_target(x));
    exchange_set_header(x, "Set-Cookie", cookie);
    exchange_set_header(x, "Location", location.data);
    exchange_reply(x, 302, NULL, NULL, 0);
    return true;
}

/* A guest's own server may use the two headers that carry API keys, so other values pass. */
bool port_head_is_private(const struct port_tokens *tokens, const char *name, const char *value)
{
    if (strstr(value, tokens->own.hex) || strstr(value, tokens->traffic) ||
        strstr(value, tokens->access))
        return true;
    if (strcasecmp(name, "Authorization") != 0 && strcasecmp(name, "X-API-Key") != 0)
        return false;
    SCOPED_TENANT struct tenant *by_value = tenants_authenticate(value);
    SCOPED_TENANT struct tenant *after_scheme = tenants_authenticate(value + strcspn(value, " \t"));
    return by_value || after_scheme || strstr(value, "e2b_");
}

/* Whether `mask` is a host name once ${PORT} is replaced. */
static bool is_mask(const char *mask)
{
    SCOPED_FREE char *host = text_copy(mask);
    char *variable = strstr(host, "${PORT}");

    if (variable)
        memset(variable, '0', strlen("${PORT}"));
    return *host && strlen(host) <= MASK_SIZE_MAX && port_host_is_plain(host);
}

int port_options_read(json_object *network, const struct policy *policy, json_object *config,
                      struct error *err)
{
    json_object *is_public = json_object_object_get(network, "allowPublicTraffic");
    json_object *mask = json_object_object_get(network, "maskRequestHost");

    if (is_public && !json_object_is_type(is_public, json_type_boolean))
        return fail(err, ERROR_BAD_REQUEST, "'network.allowPublicTraffic' must be true or false");
    if (mask && (!json_text(mask) || !is_mask(json_text(mask))))
        return fail(err, ERROR_BAD_REQUEST,
                    "'network.maskRequestHost' must be a host, such as localhost:${PORT}");
    if (is_public && json_object_get_boolean(is_public) && !policy->ports.is_public)
        return fail(err, ERROR_DENIED,
                    "denied: 'allowPublicTraffic' needs \"public\": true in the policy's "
                    "sessions.ports");
    if (is_public)
        json_set_flag(config, "private_ports", !json_object_get_boolean(is_public));
    if (mask)
        json_set_text(config, "host_mask", json_text(mask));
    return 0;
}
