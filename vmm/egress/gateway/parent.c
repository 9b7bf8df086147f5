/* The upstream proxy, from the policy or else from the usual environment variables. */
#include <ctype.h>
#include <poll.h>
#include <string.h>
#include <unistd.h>

#include "vmm/base/base64.h"
#include "vmm/base/clock.h"
#include "vmm/base/fd.h"
#include "vmm/base/memory.h"
#include "vmm/base/pasted.h"
#include "vmm/egress/gateway/gateway.h"

#define ANSWER_TIME_LIMIT (30 * SECOND)
#define ANSWER_SIZE_MAX 16384

static struct parent_proxy proxies[2]; /* for TLS and TCP, and for plain HTTP */
static const char *no_proxy;

static const char *setting(json_object *settings, const char *key, const char *lower,
                           const char *upper)
{
    const char *text = json_get_text(settings, key);

    if (!text)
        text = getenv(lower) ? getenv(lower) : getenv(upper);
    return text ? text : "";
}

static void read_credentials(struct buffer *out, const char *text, size_t size)
{
    SCOPED_BUFFER struct buffer plain = {0};

    for (size_t i = 0; i < size; i++) {
        char byte = text[i];
        if (byte == '%' && isxdigit((unsigned char)text[i + 1]) &&
            isxdigit((unsigned char)text[i + 2])) {
            byte = (char)strtol((const char[]){text[i + 1], text[i + 2], '\0'}, NULL, 16);
            i += 2;
        }
        buffer_append(&plain, &byte, 1);
    }
    if (!memchr(text, ':', size))
        buffer_append(&plain, ":", 1);
    base64_append(out, plain.data, plain.size);
}

/* The error does not quote the URL, which may hold a password. */
static int read_url(struct parent_proxy *proxy, const char *pasted, struct error *err)
{
    size_t size = strlen(pasted);
    const char *start = pasted_trim(pasted, &size);
    SCOPED_FREE char *trimmed = text_copy_n(start, size);
    const char *url = trimmed;

    if (!*url)
        return 0;
    if (!strncasecmp(url, "http://", 7))
        url += 7;
    const char *at = strrchr(url, '@');
    const char *authority = at ? at + 1 : url;
    if (strstr(url, "://") ||
        !endpoint_parse(authority, strcspn(authority, "/"), HTTP_PORT, &proxy->endpoint))
        return fail(err, ERROR_BAD_USAGE,
                    "the upstream proxy (network.proxy, https_proxy or http_proxy) is not written "
                    "as http://[USER:PASSWORD@]HOST[:PORT]");
    if (at)
        read_credentials(&proxy->credentials, url, (size_t)(at - url));
    return 0;
}

int parent_configure(json_object *settings, struct error *err)
{
    no_proxy = setting(settings, "no_proxy", "no_proxy", "NO_PROXY");
    if (read_url(&proxies[0], setting(settings, "proxy", "https_proxy", "HTTPS_PROXY"), err) < 0)
        return -1;
    return read_url(&proxies[1], setting(settings, "proxy", "http_proxy", "HTTP_PROXY"), err);
}

/* A no_proxy entry matches a name and its subdomains, with or without a leading "." or "*.". */
static bool bypasses_proxy(const char *host)
{
    for (const char *entry = no_proxy; *(entry += strspn(entry, ", "));) {
        const size_t length = strcspn(entry, ", ");
        const size_t mark = strspn(entry, "*.");
        char wildcard[2 + HOST_SIZE] = "*.";

        if (length == 1 && *entry == '*')
            return true;
        if (host_parse(entry + mark, length - mark, wildcard + 2) &&
            (!strcmp(wildcard + 2, host) || host_covers(wildcard, host)))
            return true;
        entry += length;
    }
    return false;
}

const struct parent_proxy *parent_for(const char *host, bool plain_http)
{
    const struct parent_proxy *proxy = &proxies[plain_http];

    return proxy->endpoint.port && !bypasses_proxy(host) ? proxy : NULL;
}

int parent_tunnel(const struct parent_proxy *proxy, int socket, const struct endpoint *endpoint,
                  struct error *err)
{
    const int64_t deadline = clock_now() + ANSWER_TIME_LIMIT;
    const struct endpoint_text target = endpoint_format(endpoint, 0);
    SCOPED_BUFFER struct buffer request = {0};
    char answer[ANSWER_SIZE_MAX + 1] = "";

    buffer_printf(&request, "CONNECT %s HTTP/1.1\r\nHost: %s\r\n", target.text, target.text);
    if (proxy->credentials.size)
        buffer_printf(&request, "Proxy-Authorization: Basic %s\r\n", proxy->credentials.data);
    buffer_printf(&request, "\r\n");
    if (fd_write_all(socket, request.data, request.size) < 0)
        return fail_errno(err, "cannot ask for a tunnel");
    /* Read a byte at a time, since what follows the proxy's answer is for the broker. */
    for (size_t size = 0; size < 4 || strcmp(answer + size - 4, "\r\n\r\n") != 0; size++) {
        if (size == ANSWER_SIZE_MAX || fd_wait(socket, POLLIN, deadline) < 0 ||
            read(socket, answer + size, 1) != 1)
            return fail(err, ERROR_HOST_ERROR, "it did not answer");
    }
    const long status = strncmp(answer, "HTTP/1.", 7) ? 0 : strtol(answer + 8, NULL, 10);
    return status / 100 == 2 ? 0 : fail(err, ERROR_HOST_ERROR, "it answered %ld", status);
}
