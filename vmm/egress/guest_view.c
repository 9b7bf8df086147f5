#include "vmm/egress/guest_view.h"

#include <stdio.h>
#include <string.h>

#include "vmm/base/buffer.h"
#include "vmm/base/memory.h"
#include "vmm/egress/address.h"
#include "vmm/egress/plan.h"
#include "vmm/protocol/relay.h"

#define LOOPBACK "127.0.0.1"
#define NAMES_NETWORK "127.77.0."
/* This leaves the relay room for two listeners for each of a policy's forwarded ports. */
#define NAMES_MAX 120

struct listing {
    json_object *ports;
    json_object *taken;     /* "address:port" as keys */
    json_object *addresses; /* by name */
    struct buffer hosts;
};

static void add_variable(json_object *variables, const char *name, const char *value)
{
    SCOPED_FREE char *text = text_format("%s=%s", name, value);

    json_append_text(variables, text);
}

static bool is_proxied(json_object *plan, const char *host)
{
    json_object *rule;

    for (size_t i = 0; (rule = plan_rule(plan, i)); i++) {
        if (!strcmp(json_get_text(rule, "host"), host) && !plan_number(rule, "guest_port"))
            return true;
    }
    return false;
}

/* Sets no_proxy so that loopback names mean the guest itself, except those that a rule names. */
static void add_no_proxy(json_object *variables, json_object *plan)
{
    static const char *const own[] = {"localhost", LOOPBACK, "::1", "0.0.0.0"};
    char list[64] = "";

    for (size_t i = 0, used = 0; i < ARRAY_LEN(own); i++) {
        if (!is_proxied(plan, own[i]))
            used +=
                (size_t)snprintf(list + used, sizeof(list) - used, "%s%s", used ? "," : "", own[i]);
    }
    add_variable(variables, "no_proxy", list);
    add_variable(variables, "NO_PROXY", list);
}

json_object *guest_view_variables(json_object *plan)
{
    static const char *const proxies[] = {"http_proxy", "https_proxy", "HTTP_PROXY", "HTTPS_PROXY"};
    static const char *const bundles[] = {"SSL_CERT_FILE",  "REQUESTS_CA_BUNDLE",  "CURL_CA_BUNDLE",
                                          "GIT_SSL_CAINFO", "NODE_EXTRA_CA_CERTS", "PIP_CERT",
                                          "AWS_CA_BUNDLE",  "CARGO_HTTP_CAINFO"};
    json_object *variables = json_new_array();
    char url[32];

    snprintf(url, sizeof(url), "http://" LOOPBACK ":%d", RELAY_PROXY_PORT);
    for (size_t i = 0; i < ARRAY_LEN(proxies); i++)
        add_variable(variables, proxies[i], url);
    add_no_proxy(variables, plan);
    for (size_t i = 0; i < ARRAY_LEN(bundles); i++)
        add_variable(variables, bundles[i], RELAY_BUNDLE);
    add_variable(variables, "NODE_USE_ENV_PROXY", "1");
    add_variable(variables, "APT_CONFIG", RELAY_APT_CONFIG);
    json_object_object_foreach (json_get(plan, "secrets", json_type_object), name, secret) {
        (void)name;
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

/* If two services want the same address and port, the first gets it. */
static void add_port(struct listing *listing, const char *address, int64_t port, size_t service)
{
    char key[64];

    snprintf(key, sizeof(key), "%s:%d", address, (int)port);
    if (json_get_flag(listing->taken, key))
        return;
    json_set_flag(listing->taken, key, true);
    json_object *entry = json_new_object();
    json_set_text(entry, "address", address);
    json_set_int(entry, "port", port);
    json_set_int(entry, "service", (int64_t)service);
    json_append(listing->ports, entry);
}

static void add_named_port(struct listing *listing, const char *host, int64_t port, size_t service)
{
    const int count = json_object_object_length(listing->addresses);
    struct in6_addr literal;
    char address[32];

    if (*host == '*' || !strcmp(host, "localhost") || address_parse(host, &literal))
        return;
    if (!json_get_text(listing->addresses, host)) {
        if (count == NAMES_MAX)
            return;
        snprintf(address, sizeof(address), NAMES_NETWORK "%d", count + 1);
        json_set_text(listing->addresses, host, address);
        buffer_printf(&listing->hosts, "%s\t%s\n", address, host);
    }
    add_port(listing, json_get_text(listing->addresses, host), port, service);
}

json_object *guest_view_ports(json_object *plan)
{
    struct listing listing = {json_new_array(), json_new_object(), json_new_object(), {0}};
    json_object *view = json_new_object();
    json_object *rule;

    add_port(&listing, LOOPBACK, RELAY_PROXY_PORT, RELAY_PROXY);
    for (size_t i = 0; (rule = plan_rule(plan, i)); i++) {
        const int64_t port = plan_number(rule, "guest_port");
        if (port) {
            add_port(&listing, LOOPBACK, port, i + 1);
            add_named_port(&listing, json_get_text(rule, "host"), port, i + 1);
        }
    }
    for (size_t i = 0; (rule = plan_rule(plan, i)); i++) {
        if (!plan_number(rule, "guest_port") &&
            port_covers((uint16_t)plan_number(rule, "port"), HTTPS_PORT))
            add_named_port(&listing, json_get_text(rule, "host"), HTTPS_PORT, i + 1);
    }
    json_set(view, "ports", listing.ports);
    json_set_text(view, "hosts", listing.hosts.data);
    json_release(&listing.taken);
    json_release(&listing.addresses);
    buffer_free(&listing.hosts);
    return view;
}
