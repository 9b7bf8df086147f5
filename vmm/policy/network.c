/* Reads a policy's egress rules and secrets. */
#include <string.h>

#include "vmm/egress/address.h"
#include "vmm/egress/proxy_settings.h"
#include "vmm/policy/egress_rules.h"
#include "vmm/policy/fields.h"
#include "vmm/protocol/relay.h"

#define GUEST_PORTS_MAX 64
#define PORT_MAX 65535
#define HTTP_TOKEN ASCII_WORD "!#$%&'*+-.^_`|~" /* RFC 9110, 5.6.2 */

static bool is_address(const char *text)
{
    struct in6_addr address;

    return address_parse(text, &address);
}

static bool is_token(const char *text)
{
    return *text && !text[strspn(text, HTTP_TOKEN)];
}

static bool is_header(const char *text)
{
    return is_token(text) && strcasecmp(text, "Host") != 0 &&
           strcasecmp(text, "Content-Length") != 0 && strcasecmp(text, "Transfer-Encoding") != 0;
}

static bool is_url_path(const char *text)
{
    return (*text == '/' || *text == '*') && !strpbrk(text, "?# \t\r\n");
}

static bool is_format(const char *text)
{
    return strstr(text, "{}") && !strpbrk(text, "\r\n");
}

static bool is_user(const char *text)
{
    return !strpbrk(text, ":\r\n");
}

/* Defines a reader of strings that pass `test`. */
#define TEXT_READER(name, test, what)                                                              \
    static void name(struct loader *loader, const struct item *item, void *target)                 \
    {                                                                                              \
        const char *text = json_text(item->value);                                                 \
        if (item_require(loader, item, text && test(text), what))                                  \
            *(const char **)target = text;                                                         \
    }

TEXT_READER(read_address, is_address, "an IPv4 or IPv6 address")
TEXT_READER(read_method, is_token, "an HTTP method")
TEXT_READER(read_url_path, is_url_path, "a path such as \"/v1/*\", with no query")
TEXT_READER(read_header, is_header, "the name of an HTTP header that does not frame or route")
TEXT_READER(read_format, is_format, "one line with {} where the secret goes")
TEXT_READER(read_basic_user, is_user, "a user name with no ':'")

static void read_host(struct loader *loader, const struct item *item, void *target)
{
    const char *text = json_text(item->value);
    char pattern[HOST_SIZE];

    if (item_require(loader, item, text && host_parse_pattern(text, pattern),
                     "a host such as \"api.example.org\" or \"*.example.org\""))
        *(const char **)target = loader_format(loader, "%s", pattern);
}

/* The fault does not quote it, since it may hold a password. */
static void read_proxy(struct loader *loader, const struct item *item, void *target)
{
    const char *text = json_text(item->value);

    if (!text || (*text && !proxy_scheme_of(text)))
        faults_add(loader->faults, item->line,
                   "%s must be http://[USER:PASSWORD@]HOST[:PORT], the same with https, socks4 or "
                   "socks5, or \"\" for none",
                   item->name);
    *(const char **)target = text;
}

static void read_methods(struct loader *loader, const struct item *item, void *target)
{
    read_list(loader, item, read_method, target);
}

static void read_url_paths(struct loader *loader, const struct item *item, void *target)
{
    read_list(loader, item, read_url_path, target);
}

static void read_port(struct loader *loader, const struct item *item, void *target)
{
    int64_t port = json_object_get_int64(item->value);

    if (item_require(loader, item, port >= 1 && port <= PORT_MAX, "a port from 1 to 65535"))
        read_count(loader, item, target);
}

void read_egress(struct loader *loader, const struct item *item, void *target)
{
    static const struct field fields[] = {
        FIELD(egress_rule, "host", read_host, host),
        FIELD(egress_rule, "port", read_port, port),
        FIELD(egress_rule, "guest_port", read_port, guest_port),
        FIELD(egress_rule, "methods", read_methods, methods),
        FIELD(egress_rule, "paths", read_url_paths, paths),
        FIELD(egress_rule, "secret", read_word, secret),
        FIELD(egress_rule, "address", read_address, address),
        FIELD(egress_rule, "ca_file", read_own_path, ca_file),
        FIELD(egress_rule, "tools_only", read_flag, tools_only),
        {0},
    };
    size_t count = item_is_list(loader, item) ? json_object_array_length(item->value) : 0;
    struct egress_rule **slot = target;

    *slot = NULL;
    for (size_t i = 0; i < count; i++, slot = &(*slot)->next) {
        const struct item element = item_element(item, i);
        *slot = loader_allocate(loader, sizeof(**slot));
        (*slot)->origin = item_origin(loader, &element);
        if (read_fields(loader, &element, fields, *slot))
            item_needs(loader, &element, "host");
    }
}

void read_webhooks(struct loader *loader, const struct item *item, void *target)
{
    static const struct field fields[] = {
        FIELD(webhook_rule, "host", read_host, host),
        FIELD(webhook_rule, "port", read_port, port),
        FIELD(webhook_rule, "address", read_address, address),
        FIELD(webhook_rule, "ca_file", read_own_path, ca_file),
        FIELD(webhook_rule, "secret_from_env", read_variable, secret_from_env),
        {0},
    };
    struct webhook_rule **slot = target;

    *slot = NULL;
    if (!item_is_list(loader, item))
        return;
    for (size_t i = 0; i < json_object_array_length(item->value); i++, slot = &(*slot)->next) {
        const struct item element = item_element(item, i);
        *slot = loader_allocate(loader, sizeof(**slot));
        (*slot)->origin = item_origin(loader, &element);
        if (!read_fields(loader, &element, fields, *slot))
            continue;
        item_needs(loader, &element, "host");
        item_needs(loader, &element, "secret_from_env");
    }
}

void read_tool_egress(struct loader *loader, const struct item *item, void *target)
{
    const char *word = json_text(item->value);
    struct tool *tool = target;

    tool->has_egress = true;
    tool->inherits_egress = word && !strcmp(word, "policy");
    tool->egress = NULL;
    if (!tool->inherits_egress &&
        item_require(loader, item, json_object_is_type(item->value, json_type_array),
                     "a list of rules, or \"policy\" for all of the policy's"))
        read_egress(loader, item, &tool->egress);
}

static void read_secret_command(struct loader *loader, const struct item *item, void *target)
{
    struct secret *secret = target;

    read_command(loader, item, &secret->from_command);
    secret->folder = loader->folder;
    loader_own_command(loader, item, &secret->from_command);
}

static void read_secret_type(struct loader *loader, const struct item *item, void *target)
{
    const char *text = json_text(item->value);

    if (item_require(loader, item, text && (!strcmp(text, "token") || !strcmp(text, "aws")),
                     "\"token\" or \"aws\""))
        *(bool *)target = text && !strcmp(text, "aws");
}

static void check_secret(struct loader *loader, const struct item *item,
                         const struct secret *secret)
{
    static const char *const sources[] = {"from_env", "from_file", "from_command", "from_identity"};
    size_t count = 0;

    for (size_t i = 0; i < ARRAY_LEN(sources); i++)
        count += json_object_object_get_ex(item->value, sources[i], NULL) != 0;
    const bool exchanges = secret->from_identity && secret->from_command.items;
    item_require(loader, item, count == (exchanges ? 2 : 1),
                 "given one of \"from_env\", \"from_file\", \"from_command\" and "
                 "\"from_identity\", or the last two");
    if (secret->is_aws && (secret->header || secret->format || secret->basic_user))
        faults_add(loader->faults, item->line,
                   "%s is an AWS key, which takes no \"header\", \"format\" or \"basic_user\"",
                   item->name);
    if (secret->is_aws && secret->from_identity && !exchanges)
        faults_add(loader->faults, item->line,
                   "%s is an AWS key, so it needs a \"from_command\" that exchanges its token",
                   item->name);
    if (secret->format && secret->basic_user)
        faults_add(loader->faults, item->line, "%s has both \"format\" and \"basic_user\"",
                   item->name);
    if (secret->ttl && (secret->from_env || secret->from_identity) && !exchanges)
        faults_add(loader->faults, item->line,
                   "%s has a \"ttl\", which is for \"from_file\" and \"from_command\"", item->name);
}

static struct secret **find_secret(struct secret **slot, const char *name)
{
    while (*slot && strcmp((*slot)->name, name) != 0)
        slot = &(*slot)->next;
    return slot;
}

void read_secrets(struct loader *loader, const struct item *item, void *target)
{
    static const struct field fields[] = {
        FIELD(secret, "from_env", read_variable, from_env),
        FIELD(secret, "from_file", read_own_path, from_file),
        WHOLE("from_command", read_secret_command),
        FIELD(secret, "from_identity", read_word, from_identity),
        FIELD(secret, "type", read_secret_type, is_aws),
        FIELD(secret, "ttl", read_duration, ttl),
        FIELD(secret, "header", read_header, header),
        FIELD(secret, "format", read_format, format),
        FIELD(secret, "basic_user", read_basic_user, basic_user),
        FIELD(secret, "guest_env", read_variable, guest_env),
        {0},
    };

    if (!item_is_object(loader, item))
        return;
    json_object_object_foreach (item->value, name, value) {
        const struct item member = item_member(item, name);
        struct secret **slot = find_secret(target, name);

        (void)value;
        if (!*slot)
            *slot = loader_allocate(loader, sizeof(**slot));
        **slot = (struct secret){item_origin(loader, &member), name, .next = (*slot)->next};
        if (read_fields(loader, &member, fields, *slot))
            check_secret(loader, &member, *slot);
    }
}

void read_network(struct loader *loader, const struct item *item, void *target)
{
    static const struct field fields[] = {
        FIELD(network_settings, "max_requests", read_count, max_requests),
        FIELD(network_settings, "max_bytes", read_size, max_bytes),
        FIELD(network_settings, "idle_timeout", read_duration, idle_timeout),
        FIELD(network_settings, "proxy", read_proxy, proxy),
        FIELD(network_settings, "no_proxy", read_text, no_proxy),
        FIELD(network_settings, "ca_file", read_own_path, ca_file),
        FIELD(network_settings, "issuer", read_word, issuer),
        {0},
    };

    read_fields(loader, item, fields, target);
}

static bool is_granted(const struct policy *policy, const struct egress_rule *rule)
{
    for (const struct egress_rule *outer = policy->egress; outer; outer = outer->next) {
        if (outer->host && egress_rule_is_within(rule, outer))
            return true;
    }
    return false;
}

static void check_guest_port(struct loader *loader, const struct egress_rule *rule, size_t *count)
{
    if (!rule->port || *rule->host == '*')
        faults_add(loader->faults, rule->origin.line,
                   "an egress rule with \"guest_port\" needs a \"port\", and a host with no '*'");
    if (rule->guest_port == RELAY_PROXY_PORT)
        faults_add(loader->faults, rule->origin.line, "the guest's port %d is its proxy's",
                   RELAY_PROXY_PORT);
    if (++*count == GUEST_PORTS_MAX + 1)
        faults_add(loader->faults, rule->origin.line, "over %d egress rules have \"guest_port\"",
                   GUEST_PORTS_MAX);
}

void check_egress(struct loader *loader, const struct egress_rule *rules, const struct tool *tool)
{
    size_t forwarded = 0;

    if (tool && !tool->has_egress && (loader->policy->egress || loader->policy->secrets)) {
        loader->faults->file = tool->origin.file;
        faults_note(loader->faults, tool->origin.line,
                    "tools.%s has no \"egress\", so it gets no network and no secret: list "
                    "its rules, or set it to \"policy\" for all of the policy's, or to [] if it "
                    "needs none",
                    tool->name);
    }
    for (const struct egress_rule *rule = rules; rule; rule = rule->next) {
        loader->faults->file = rule->origin.file;
        if (rule->secret && !*find_secret(&loader->policy->secrets, rule->secret))
            faults_add(loader->faults, rule->origin.line,
                       "an egress rule names the secret \"%s\", which secrets lacks", rule->secret);
        if (!rule->host)
            continue;
        if (tool && !is_granted(loader->policy, rule))
            faults_add(loader->faults, rule->origin.line,
                       "tools.%s.egress names %s, which the policy's egress does not grant with "
                       "that port and address",
                       tool->name, rule->host);
        if (!tool && rule->guest_port)
            check_guest_port(loader, rule, &forwarded);
        if (!tool && !rule->address && address_is_plainly_private(rule->host))
            faults_note(loader->faults, rule->origin.line,
                        "%s is private, so its egress rule allows nothing without \"address\"",
                        rule->host);
    }
}
