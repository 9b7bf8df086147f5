/* Chooses the upstream proxy, by the policy or else by the usual environment variables. */
#include <ctype.h>
#include <string.h>

#include "vmm/base/base64.h"
#include "vmm/base/memory.h"
#include "vmm/base/pasted.h"
#include "vmm/egress/gateway/gateway.h"

static struct parent_proxy proxies[2]; /* for TLS and TCP, and for plain HTTP */
static const char *no_proxy;

/* The policy's `key`, or else the first of the variables that is not empty. */
static const char *setting(json_object *settings, const char *key, const char *const *variables)
{
    const char *text = json_get_text(settings, key);

    for (; !text && *variables; variables++) {
        const char *value = getenv(*variables);
        text = value && *value ? value : NULL;
    }
    return text ? text : "";
}
#define SETTING(settings, key, ...) setting(settings, key, (const char *const[]){__VA_ARGS__, NULL})

static void append_unescaped(struct buffer *out, const char *text, const char *end)
{
    for (; text < end; text++) {
        char byte = *text;
        if (byte == '%' && isxdigit((unsigned char)text[1]) && isxdigit((unsigned char)text[2])) {
            byte = (char)strtol((const char[]){text[1], text[2], '\0'}, NULL, 16);
            text += 2;
        }
        buffer_append(out, &byte, 1);
    }
}

static void read_credentials(struct parent_proxy *proxy, const char *text, const char *end)
{
    const char *colon = memchr(text, ':', (size_t)(end - text));
    SCOPED_BUFFER struct buffer both = {0};

    append_unescaped(&proxy->user, text, colon ? colon : end);
    append_unescaped(&proxy->password, colon ? colon + 1 : end, end);
    append_unescaped(&both, text, end);
    if (!colon)
        buffer_append(&both, ":", 1);
    base64_append(&proxy->basic, both.data, both.size);
}

/* The error does not quote the URL, which may hold a password. */
static int read_url(struct parent_proxy *proxy, const char *pasted, struct error *err)
{
    size_t size = strlen(pasted);
    const char *start = pasted_trim(pasted, &size);
    SCOPED_FREE char *trimmed = text_copy_n(start, size);
    const struct proxy_scheme *named = proxy_scheme_of(trimmed);
    const struct proxy_scheme *scheme = named ? named : proxy_scheme_of("http://");

    if (!*trimmed)
        return 0;
    const char *url = named ? trimmed + strlen(named->prefix) : trimmed;
    const char *at = strrchr(url, '@');
    const char *authority = at ? at + 1 : url;
    if (strstr(url, "://") ||
        !endpoint_parse(authority, strcspn(authority, "/"), scheme->port, &proxy->endpoint))
        return fail(err, ERROR_BAD_USAGE,
                    "the upstream proxy (network.proxy, https_proxy, http_proxy or all_proxy) is "
                    "not written as SCHEME://[USER:PASSWORD@]HOST[:PORT], with http, https, socks4 "
                    "or socks5 for SCHEME");
    proxy->protocol = scheme->protocol;
    proxy->resolves = scheme->resolves;
    if (at)
        read_credentials(proxy, url, at);
    if (proxy->protocol == PROXY_SOCKS5 && MAX(proxy->user.size, proxy->password.size) > UINT8_MAX)
        return fail(err, ERROR_BAD_USAGE,
                    "a SOCKS proxy's user and password have 255 bytes at most");
    return 0;
}

int parent_configure(json_object *settings, struct error *err)
{
    const char *secure =
        SETTING(settings, "proxy", "https_proxy", "HTTPS_PROXY", "all_proxy", "ALL_PROXY");
    const char *plain =
        SETTING(settings, "proxy", "http_proxy", "HTTP_PROXY", "all_proxy", "ALL_PROXY");

    no_proxy = SETTING(settings, "no_proxy", "no_proxy", "NO_PROXY");
    if (read_url(&proxies[0], secure, err) < 0 || read_url(&proxies[1], plain, err) < 0)
        return -1;
    if (proxies[0].protocol == PROXY_HTTPS || proxies[1].protocol == PROXY_HTTPS)
        return parent_tls_prepare(json_get_text(settings, "ca_file"), err);
    return 0;
}

const struct parent_proxy *parent_for(const struct endpoint *endpoint, bool plain_http)
{
    const struct parent_proxy *proxy = &proxies[plain_http];

    return proxy->endpoint.port && !no_proxy_covers(no_proxy, endpoint) ? proxy : NULL;
}
