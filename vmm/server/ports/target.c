#include "vmm/server/ports/target.h"

#include <ctype.h>
#include <stdio.h>
#include <string.h>

#include "vmm/policy/ports.h"
#include "vmm/sandbox/store.h"
#include "vmm/server/front.h"

bool port_host_is_plain(const char *text)
{
    while (isalnum((unsigned char)*text) || (*text && strchr("-._:[]", *text)))
        text++;
    return !*text;
}

/* Strict, so that the API's own name is not taken for a sandbox's. It may have a node's tag. */
static bool is_whole_id(const char *id)
{
    const char *tag_end = strchr(id, '-');
    const char *digits = tag_end ? tag_end + 1 : id;

    return store_is_id(id) && strlen(digits) == 2 * (size_t)SANDBOX_ID_BYTES &&
           !digits[strspn(digits, "0123456789abcdef")];
}

static bool is_guests(uint16_t port)
{
    return port != PORT_OF_ENVD && port != PORT_OF_INTERPRETER;
}

/* Any domain will do. A name of this form never reaches the API, however DNS is set up. */
static bool read_host(const char *given, struct port_target *target)
{
    char host[HOST_SIZE_MAX] = "";

    for (size_t i = 0; given && i < strnlen(given, sizeof(host) - 1); i++)
        host[i] = (char)tolower((unsigned char)given[i]);
    const size_t digits = strspn(host, "0123456789");
    if (digits == 0 || host[digits] != '-')
        return false;
    const char *id = host + digits + 1;
    const size_t length = strcspn(id, ".:");
    if (length >= sizeof(target->id))
        return false;
    snprintf(target->id, sizeof(target->id), "%.*s", (int)length, id);
    target->port = port_parse(host, digits);
    if (!is_whole_id(target->id) || !is_guests(target->port))
        return false;
    memcpy(target->host, host, sizeof(host));
    return true;
}

int port_target_read(const struct exchange *x, struct port_target *target, struct error *err)
{
    const char *scheme = exchange_header(x, "X-Forwarded-Proto");
    const char *port = exchange_header(x, "E2b-Sandbox-Port");
    const char *id = exchange_header(x, "E2b-Sandbox-Id");

    *target = (struct port_target){.is_https =
                                       service.has_tls || (scheme && !strcasecmp(scheme, "https"))};
    if (!read_host(exchange_header(x, "Host"), target)) {
        target->port = port ? port_parse(port, strlen(port)) : 0;
        if (!port || !*port || !is_guests(target->port))
            return 0;
        snprintf(target->id, sizeof(target->id), "%s", id && store_is_id(id) ? id : "");
    }
    if (!target->port || !*target->id || !port_host_is_plain(target->host))
        return fail(err, ERROR_BAD_REQUEST,
                    "name a sandbox and a port from 1 to 65535: in the host, as PORT-ID.DOMAIN, or "
                    "in the headers E2b-Sandbox-Id and E2b-Sandbox-Port");
    return 1;
}

bool port_url_is_own(const struct port_target *target, const char *url)
{
    const size_t size = strlen(target->host);

    return size > 0 && !strncmp(url, "//", 2) && !strncasecmp(url + 2, target->host, size) &&
           (!url[2 + size] || strchr("/?#", url[2 + size]));
}
