/* Turns a secret into a request header, and remembers its values to scrub them from responses. */
#include <pthread.h>
#include <stdatomic.h>
#include <string.h>

#include "vmm/base/base64.h"
#include "vmm/base/memory.h"
#include "vmm/egress/proxy/session.h"
#include "vmm/egress/scrub.h"

/* How many of each secret's latest values are scrubbed. */
#define VALUES_KEPT 4

struct known_secret {
    json_object *secret;
    struct buffer values[VALUES_KEPT]; /* a ring: the scrub patterns of each value */
    size_t newest;
    struct known_secret *next;
};

static struct known_secret *known_secrets;
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static _Atomic uint64_t generation = 1; /* goes up with each new value */

/* The caller holds the lock. */
static struct known_secret *find_known(const json_object *secret)
{
    struct known_secret *entry = known_secrets;

    while (entry && entry->secret != secret)
        entry = entry->next;
    return entry;
}

/* Takes ownership of `patterns`, unless they are those of the secret's newest value. */
static void remember(json_object *secret, struct buffer *patterns)
{
    pthread_mutex_lock(&lock);
    struct known_secret *entry = find_known(secret);
    if (!entry) {
        entry = memory_new(1, sizeof(*entry));
        *entry = (struct known_secret){.secret = secret, .next = known_secrets};
        known_secrets = entry;
    }
    const char *newest = entry->values[entry->newest].data;
    if (patterns->data && (!newest || strcmp(newest, patterns->data) != 0)) {
        entry->newest = (entry->newest + 1) % VALUES_KEPT;
        buffer_free(&entry->values[entry->newest]);
        entry->values[entry->newest] = *patterns;
        *patterns = (struct buffer){0};
        generation++;
    }
    pthread_mutex_unlock(&lock);
}

static void append_patterns(struct exchange_options *options)
{
    struct buffer *patterns = &options->patterns;

    pthread_mutex_lock(&lock);
    options->generation = generation;
    for (const struct known_secret *entry = known_secrets; entry; entry = entry->next) {
        for (size_t i = 0; i < VALUES_KEPT; i++) {
            if (entry->values[i].data)
                buffer_append(patterns, entry->values[i].data, entry->values[i].size);
        }
    }
    pthread_mutex_unlock(&lock);
}

/* Finds the header in which the guest put its placeholder. Only headers that services take keys in
 * are searched, since a service might store or show any other. */
static const char *find_key_header(const struct http_message *request, const char *placeholder)
{
    static const char *const headers[] = {"Authorization",  "X-API-Key",     "API-Key",
                                          "X-Goog-API-Key", "Private-Token", "X-Auth-Token"};

    for (size_t i = 0; request && placeholder && i < ARRAY_LEN(headers); i++) {
        const char *value = http_field(request, headers[i]);
        if (value && !strcmp(value, placeholder))
            return headers[i];
    }
    return NULL;
}

static void append_formatted(struct buffer *out, const char *format, const char *secret)
{
    for (const char *mark; (mark = strstr(format, "{}")); format = mark + 2)
        buffer_printf(out, "%.*s%s", (int)(mark - format), format, secret);
    buffer_printf(out, "%s", format);
}

static void append_basic(struct buffer *out, const char *user, const char *secret,
                         struct buffer *patterns)
{
    SCOPED_BUFFER struct buffer pair = {0};
    SCOPED_BUFFER struct buffer encoded = {0};

    buffer_printf(&pair, "%s:%s", user, secret);
    base64_append(&encoded, pair.data, pair.size);
    scrub_add(patterns, encoded.data);
    buffer_printf(out, "Basic %s", encoded.data);
}

/* Returns NULL if the rule has no secret. */
static json_object *secret_of(json_object *plan, size_t rule)
{
    const char *name = json_get_text(plan_rule(plan, rule), "secret");

    return name ? json_get(json_get(plan, "secrets", json_type_object), name, json_type_object)
                : NULL;
}

int credential_make(struct session *session, const struct route *route,
                    const struct http_message *request, struct credential *credential,
                    struct error *err)
{
    json_object *secret = secret_of(session->plan, route->rule);
    SCOPED_BUFFER struct buffer patterns = {0};
    struct gateway_answer answer;

    if (!secret)
        return 0;
    const char *user = json_get_text(secret, "basic_user");
    const char *followed = json_get_flag(secret, "follows_guest")
                               ? find_key_header(request, json_get_text(secret, "placeholder"))
                               : NULL;
    const char *format = followed ? "{}" : json_get_text(secret, "format");

    credential->header = followed ? followed : json_get_text(secret, "header");
    if (upstream_fetch_secret(session, route, &answer, err) < 0)
        return -1;
    scrub_add(&patterns, answer.text);
    if (user)
        append_basic(&credential->value, user, answer.text, &patterns);
    else
        append_formatted(&credential->value, format, answer.text);
    remember(secret, &patterns);
    return 0;
}

static int ensure_known(struct session *session, const struct route *route, struct error *err)
{
    struct credential unsent = {0};

    pthread_mutex_lock(&lock);
    const bool known = find_known(secret_of(session->plan, route->rule));
    pthread_mutex_unlock(&lock);
    const int status = known ? 0 : credential_make(session, route, NULL, &unsent, err);
    buffer_free(&unsent.value);
    return status;
}

int credential_watch(struct session *session, const struct endpoint *endpoint,
                     struct exchange_options *options, struct error *err)
{
    struct route route = {.endpoint = *endpoint};
    bool gets_any = false;

    for (json_object *rule; (rule = plan_rule(session->plan, route.rule)); route.rule++) {
        if (!json_get_text(rule, "secret") ||
            !host_covers(json_get_text(rule, "host"), endpoint->host))
            continue;
        const uint16_t port = (uint16_t)plan_number(rule, "port");
        route.endpoint.port = port ? port : HTTPS_PORT;
        if (ensure_known(session, &route, err) < 0)
            return -1;
        gets_any = true;
    }
    if (gets_any)
        append_patterns(options);
    options->initial_size = options->patterns.size;
    return 0;
}

void credential_refresh(struct exchange_options *options)
{
    if (options->generation == 0 || options->generation == generation)
        return;
    options->patterns.size = options->initial_size;
    append_patterns(options);
}
