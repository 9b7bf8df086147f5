#include "vmm/egress/guest_view.h"

#include <arpa/inet.h>
#include <stdio.h>
#include <string.h>

#include "vmm/base/buffer.h"
#include "vmm/base/memory.h"
#include "vmm/egress/grant.h"
#include "vmm/egress/plan.h"
#include "vmm/protocol/relay.h"

#define LOOPBACK "127.0.0.1"

static void add_variable(json_object *variables, const char *name, const char *value)
{
    SCOPED_FREE char *text = text_format("%s=%s", name, value);

    json_append_text(variables, text);
}

static json_object *grant_of(json_object *plan)
{
    return json_get(plan, "hosts", json_type_array);
}

/* The entries of the plan's grant, or else of its rules. */
static json_object *granted_host(json_object *plan, size_t index)
{
    return grant_of(plan) ? json_object_array_get_idx(grant_of(plan), index)
                          : plan_rule(plan, index);
}

static bool is_proxied(json_object *plan, const char *host)
{
    json_object *rule;

    for (size_t i = 0; (rule = plan_rule(plan, i)); i++) {
        if (plan_number(rule, "guest_port") && !strcmp(json_get_text(rule, "host"), host))
            return false;
    }
    for (size_t i = 0; (rule = granted_host(plan, i)); i++) {
        if (host_covers(host, json_get_text(rule, "host")))
            return true;
    }
    return false;
}

/* Sets no_proxy so that the guest's usual names for itself skip the proxy, except those that are
 * granted. */
static void add_no_proxy(json_object *variables, json_object *plan)
{
    static const char *const own[] = {"localhost",    LOOPBACK,     "::1",       "0.0.0.0",
                                      "*.localhost",  "mayfly",     "127.0.1.1", "ip6-localhost",
                                      "ip6-loopback", RELAY_ADDRESS};
    SCOPED_BUFFER struct buffer list = {0};

    for (size_t i = 0; i < ARRAY_LEN(own); i++) {
        if (!is_proxied(plan, own[i]))
            buffer_printf(&list, "%s%s", list.size ? "," : "", own[i] + (*own[i] == '*'));
    }
    add_variable(variables, "no_proxy", list.data ?: "");
    add_variable(variables, "NO_PROXY", list.data ?: "");
}

json_object *guest_view_variables(json_object *plan)
{
    static const char *const proxies[] = {"http_proxy", "https_proxy", "HTTP_PROXY", "HTTPS_PROXY"};
    static const char *const bundles[] = {
        "SSL_CERT_FILE",       "REQUESTS_CA_BUNDLE",
        "CURL_CA_BUNDLE",      "GIT_SSL_CAINFO",
        "NODE_EXTRA_CA_CERTS", "PIP_CERT",
        "AWS_CA_BUNDLE",       "CARGO_HTTP_CAINFO",
        "DENO_CERT",           "GRPC_DEFAULT_SSL_ROOTS_FILE_PATH"};
    json_object *variables = json_new_array();
    char url[32];

    snprintf(url, sizeof(url), "http://" RELAY_ADDRESS ":%d", RELAY_PROXY_PORT);
    for (size_t i = 0; i < ARRAY_LEN(proxies); i++)
        add_variable(variables, proxies[i], url);
    add_no_proxy(variables, plan);
    for (size_t i = 0; i < ARRAY_LEN(bundles); i++)
        add_variable(variables, bundles[i], RELAY_BUNDLE);
    add_variable(variables, "NODE_USE_ENV_PROXY", "1");
    add_variable(variables, "APT_CONFIG", RELAY_APT_CONFIG);
    json_object_object_foreach (json_get(plan, "secrets", json_type_object), name, secret) {
        if (!plan_uses_secret(plan, name))
            continue;
        if (json_get_flag(secret, "aws")) {
            add_variable(variables, "AWS_ACCESS_KEY_ID", json_get_text(secret, "placeholder"));
            add_variable(variables, "AWS_SECRET_ACCESS_KEY", json_get_text(secret, "placeholder"));
        }
        if (json_get_text(secret, "guest_env"))
            add_variable(variables, json_get_text(secret, "guest_env"),
                         json_get_text(secret, "placeholder"));
    }
    return variables;
}

/* An address of the guest's own stays its own. A grant of one is reached through the proxy. */
static bool is_routable(const char *host)
{
    struct in6_addr six;
    struct in_addr four;

    if (inet_pton(AF_INET6, host, &six) == 1)
        return !IN6_IS_ADDR_UNSPECIFIED(&six) && !IN6_IS_ADDR_LOOPBACK(&six) &&
               !IN6_IS_ADDR_V4MAPPED(&six) && !IN6_IS_ADDR_MULTICAST(&six);
    if (inet_pton(AF_INET, host, &four) != 1)
        return false;
    const uint32_t number = ntohl(four.s_addr);
    return number >> 24 != 0 && number >> 24 != IN_LOOPBACKNET && !IN_MULTICAST(number) &&
           (number ^ ntohl(inet_addr(RELAY_ADDRESS))) >> (32 - RELAY_NETWORK_BITS) != 0;
}

/* If two rules want the same port, the first gets it. */
json_object *guest_view_routes(json_object *plan)
{
    json_object *view = json_new_object();
    json_object *ports = json_new_object();
    json_object *addresses = json_new_array();
    json_object *rule;

    for (size_t i = 0; (rule = plan_rule(plan, i)); i++) {
        if (rule_inspects(rule))
            json_set_flag(view, "intercepts", true);
        SCOPED_FREE char *port = text_format("%d", (int)plan_number(rule, "guest_port"));
        if (*port != '0' && !plan_number(ports, port) && grant_meets_rule(grant_of(plan), rule))
            json_set_int(ports, port, (int64_t)i + 1);
    }
    for (size_t i = 0; (rule = granted_host(plan, i)); i++) {
        if (is_routable(json_get_text(rule, "host")))
            json_append_text(addresses, json_get_text(rule, "host"));
    }
    json_set(view, "ports", ports);
    json_set(view, "addresses", addresses);
    return view;
}
