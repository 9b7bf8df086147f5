#include "vmm/egress/proxy/credentials.h"

#include <pthread.h>
#include <stdatomic.h>
#include <string.h>

#include "vmm/base/memory.h"
#include "vmm/egress/proxy/placeholder.h"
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
    const struct buffer *newest = &entry->values[entry->newest];
    if (patterns->data && (!newest->data || newest->size != patterns->size ||
                           memcmp(newest->data, patterns->data, patterns->size) != 0)) {
        entry->newest = (entry->newest + 1) % VALUES_KEPT;
        buffer_free(&entry->values[entry->newest]);
        entry->values[entry->newest] = *patterns;
        *patterns = (struct buffer){0};
        generation++;
    }
    pthread_mutex_unlock(&lock);
}

static void append_patterns(struct masks *masks)
{
    struct buffer *patterns = &masks->patterns;

    pthread_mutex_lock(&lock);
    masks->generation = generation;
    for (const struct known_secret *entry = known_secrets; entry; entry = entry->next) {
        for (size_t i = 0; i < VALUES_KEPT; i++) {
            if (entry->values[i].data)
                buffer_append(patterns, entry->values[i].data, entry->values[i].size);
        }
    }
    pthread_mutex_unlock(&lock);
}

/* Returns NULL if the rule has no secret. */
static json_object *secret_of(json_object *plan, size_t rule)
{
    const char *name = json_get_text(plan_rule(plan, rule), "secret");

    return name ? json_get(json_get(plan, "secrets", json_type_object), name, json_type_object)
                : NULL;
}

static void add_forms(struct buffer *patterns, const char *text)
{
    scrub_add(patterns, text);
    scrub_add_base64(patterns, text);
}

/* Gets the current value of the route's secret, and remembers it. `key` is set only for AWS. */
static int fetch(struct session *session, const struct route *route, struct gateway_answer *answer,
                 struct aws_key *key, struct error *err)
{
    json_object *secret = secret_of(session->plan, route->rule);
    const char *user = json_get_text(secret, "basic_user");
    SCOPED_BUFFER struct buffer patterns = {0};

    if (upstream_fetch_secret(session, route, answer, err) < 0)
        return -1;
    if (json_get_flag(secret, "aws")) {
        if (aws_key_parse(answer->text, strlen(answer->text), key, err) < 0)
            return -1;
        add_forms(&patterns, key->secret);
        add_forms(&patterns, key->id);
        add_forms(&patterns, key->token ? key->token : "");
    } else {
        add_forms(&patterns, answer->text);
    }
    if (user) {
        SCOPED_FREE char *encoded = placeholder_encode_basic(user, answer->text);
        scrub_add(&patterns, encoded);
    }
    remember(secret, &patterns);
    return 0;
}

int credential_apply(struct session *session, const struct route *route,
                     struct http_message *request, struct masks *masks, struct aws_signer **signer,
                     struct error *err)
{
    json_object *secret = secret_of(session->plan, route->rule);
    SCOPED(aws_key_free) struct aws_key key = {0};
    struct gateway_answer answer;

    if (!secret)
        return 0;
    if (fetch(session, route, &answer, &key, err) < 0)
        return -1;
    if (key.id)
        return aws_signer_begin(&key, request, signer, err);
    placeholder_replace(secret, answer.text, &request->fields, &masks->patterns);
    return 0;
}

static int ensure_known(struct session *session, const struct route *route, struct error *err)
{
    SCOPED(aws_key_free) struct aws_key key = {0};
    struct gateway_answer answer;

    pthread_mutex_lock(&lock);
    const bool known = find_known(secret_of(session->plan, route->rule));
    pthread_mutex_unlock(&lock);
    return known ? 0 : fetch(session, route, &answer, &key, err);
}

int credential_watch(struct session *session, const struct endpoint *endpoint, struct masks *masks,
                     struct error *err)
{
    struct route route = {.endpoint = *endpoint};
    bool gets_any = false;

    for (json_object *rule; (rule = plan_rule(session->plan, route.rule)); route.rule++) {
        if (!json_get_text(rule, "secret") ||
            !host_covers(json_get_text(rule, "host"), endpoint->host))
            continue;
        const uint16_t port = (uint16_t)plan_number(rule, "port");
        route.endpoint.port = port ? port : HTTPS_PORT;
        /* The gateway gives no secret of a port that the session's grant lacks. */
        if (rule_covers(rule, &route.endpoint) && ensure_known(session, &route, err) < 0)
            return -1;
        gets_any = true;
    }
    if (gets_any)
        append_patterns(masks);
    masks->initial_size = masks->patterns.size;
    return 0;
}

void credential_refresh(struct masks *masks)
{
    if (masks->generation == 0 || masks->generation == generation)
        return;
    masks->patterns.size = masks->initial_size;
    append_patterns(masks);
}

void credential_add_mask(struct masks *masks, const char *text)
{
    masks->patterns.size = masks->initial_size;
    scrub_add(&masks->patterns, text);
    masks->initial_size = masks->patterns.size;
    append_patterns(masks);
}
