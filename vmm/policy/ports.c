#include "vmm/policy/ports.h"

#include <arpa/inet.h>
#include <stdio.h>
#include <string.h>

#include "vmm/policy/decide.h"
#include "vmm/policy/fields.h"

uint16_t port_parse(const char *text, size_t size)
{
    unsigned port = 0;

    for (size_t i = 0; i < size; i++) {
        if (text[i] < '0' || text[i] > '9' || port > UINT16_MAX)
            return 0;
        port = port * 10 + (unsigned)(text[i] - '0');
    }
    return port <= UINT16_MAX ? (uint16_t)port : 0;
}

bool port_is_granted(const struct names *allow, uint16_t port)
{
    char text[8];

    snprintf(text, sizeof(text), "%u", port);
    return names_find(allow, text) >= 0;
}

static bool parse_address(const char *text, size_t size, uint16_t port, struct publish *publish)
{
    const size_t brackets = size > 2 && text[0] == '[' && text[size - 1] == ']';
    char host[INET6_ADDRSTRLEN];

    if (size >= sizeof(host))
        return false;
    snprintf(host, sizeof(host), "%.*s", (int)(size - 2 * brackets), text + brackets);
    if (brackets) {
        publish->address.ipv6.sin6_family = AF_INET6;
        publish->address.ipv6.sin6_port = htons(port);
        return inet_pton(AF_INET6, host, &publish->address.ipv6.sin6_addr) == 1;
    }
    publish->address.ipv4.sin_family = AF_INET;
    publish->address.ipv4.sin_port = htons(port);
    return inet_pton(AF_INET, size && strcasecmp(host, "localhost") != 0 ? host : "127.0.0.1",
                     &publish->address.ipv4.sin_addr) == 1;
}

int publish_parse(const char *text, struct publish *publish, struct error *err)
{
    const char *end = strchrnul(text, '/');
    const char *last = memrchr(text, ':', (size_t)(end - text));
    const char *first = last ? memrchr(text, ':', (size_t)(last - text)) : NULL;
    const char *host_port = first ? first + 1 : text;

    *publish = (struct publish){0};
    if (*end && strcasecmp(end, "/tcp") != 0)
        return fail(err, ERROR_BAD_USAGE, "'%.100s': only TCP can be published", text);
    const uint16_t port = last ? port_parse(host_port, (size_t)(last - host_port)) : 0;
    publish->guest_port = last ? port_parse(last + 1, (size_t)(end - last - 1)) : 0;
    if (!port || !publish->guest_port)
        return fail(err, ERROR_BAD_USAGE,
                    "'%.100s' is not [ADDRESS:]HOST_PORT:GUEST_PORT, such as 8080:3000, with one "
                    "port from 1 to 65535 on each side",
                    text);
    if (!parse_address(text, first ? (size_t)(first - text) : 0, port, publish))
        return fail(err, ERROR_BAD_USAGE,
                    "'%.100s' does not begin with an IP address, such as 0.0.0.0 or [::1]", text);
    return 0;
}

bool publish_is_local(const struct publish *publish)
{
    if (publish->address.any.sa_family == AF_INET6)
        return IN6_IS_ADDR_LOOPBACK(&publish->address.ipv6.sin6_addr);
    return ntohl(publish->address.ipv4.sin_addr.s_addr) >> IN_CLASSA_NSHIFT == IN_LOOPBACKNET;
}

/* A published port asks for no token, so one that other machines can reach is public. */
bool decide_published_ports(const struct policy *policy, const char *const *texts,
                            struct decision *decision)
{
    for (; texts && *texts; texts++) {
        struct publish publish;
        struct error err;

        if (publish_parse(*texts, &publish, &err) < 0)
            return decision_deny(decision, "port", *texts, "sessions.ports", "%s", err.message);
        if (!port_is_granted(&policy->ports.allow, publish.guest_port))
            return decision_deny(decision, "port", *texts, "sessions.ports.allow",
                                 "no entry in the policy's sessions.ports.allow grants the "
                                 "guest's port %u",
                                 publish.guest_port);
        if (!publish_is_local(&publish) && !policy->ports.is_public)
            return decision_deny(decision, "port", *texts, "sessions.ports.public",
                                 "'%.100s' would let other machines connect with no token, which "
                                 "needs the policy's sessions.ports.public",
                                 *texts);
        json_object *grant = json_new_object();
        json_set_text(grant, "kind", "port");
        json_set_text(grant, "target", *texts);
        json_set_text(grant, "rule", "sessions.ports.allow");
        json_append(decision->grants, grant);
    }
    return true;
}

static void read_port(struct loader *loader, const struct item *item, void *target)
{
    const char *text = json_object_is_type(item->value, json_type_int)
                           ? json_object_get_string(item->value)
                           : json_text(item->value);
    const uint16_t port = text ? port_parse(text, strlen(text)) : 0;

    if (item_require(loader, item, port || (text && !strcmp(text, "*")),
                     "a port from 1 to 65535, or \"*\""))
        *(const char **)target = port ? loader_format(loader, "%u", port) : "*";
}

static void read_allowed(struct loader *loader, const struct item *item, void *target)
{
    static const char *any[] = {"*", NULL};
    const char *text = json_text(item->value);

    if (text && !strcmp(text, "*"))
        *(struct names *)target = (struct names){any, 1};
    else
        read_list(loader, item, read_port, target);
}

void read_ports(struct loader *loader, const struct item *item, void *target)
{
    static const struct field fields[] = {
        FIELD(port_grant, "allow", read_allowed, allow),
        FIELD(port_grant, "public", read_flag, is_public),
        {0},
    };

    read_fields(loader, item, fields, target);
}
