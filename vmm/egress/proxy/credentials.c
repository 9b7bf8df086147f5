/* Turns a secret into a header, and remembers what must not come back. */
#include <pthread.h>
#include <stdatomic.h>
#include <string.h>

#include "vmm/base/base64.h"
#include "vmm/egress/proxy/session.h"
#include "vmm/egress/scrub.h"

/* How many of each secret's latest values are scrubbed. */
#define VALUES_KEPT 4

struct sent {
    json_object *secret;
    struct buffer values[VALUES_KEPT]; /* the patterns of each */
    size_t newest;
    struct sent *next;
};

static struct sent *all_sent;
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static _Atomic uint64_t edition = 1; /* goes up with each new value */

/* With the lock held. */
static struct sent *find_sent(const json_object *secret)
{
    struct sent *sent = all_sent;

    while (sent && sent->secret != secret)
        sent = sent->next;
    return sent;
}

/* Takes the patterns, if they are new. */
static int remember(json_object *secret, struct buffer *patterns, struct error *err)
{
    pthread_mutex_lock(&lock);
    struct sent *sent = find_sent(secret);
    if (!sent && (sent = malloc(sizeof(*sent)))) {
        *sent = (struct sent){.secret = secret, .next = all_sent};
        all_sent = sent;
    }
    const char *newest = sent ? sent->values[sent->newest].data : NULL;
    if (sent && patterns->data && (!newest || strcmp(newest, patterns->data) != 0)) {
        sent->newest = (sent->newest + 1) % VALUES_KEPT;
        buffer_free(&sent->values[sent->newest]);
        sent->values[sent->newest] = *patterns;
        *patterns = (struct buffer){0};
        edition++;
    }
    pthread_mutex_unlock(&lock);
    return sent ? 0 : fail_memory(err);
}

static int append_patterns(struct exchange_terms *terms, struct error *err)
{
    struct buffer *patterns = &terms->patterns;
    int status = 0;

    pthread_mutex_lock(&lock);
    terms->edition = edition;
    for (const struct sent *sent = all_sent; sent; sent = sent->next) {
        for (size_t i = 0; i < VALUES_KEPT && status == 0; i++) {
            if (sent->values[i].data)
                status = buffer_append(patterns, sent->values[i].data, sent->values[i].size, err);
        }
    }
    pthread_mutex_unlock(&lock);
    return status;
}

/* Where the guest put its placeholder, among the headers that services take keys in. Any other
 * header might be stored or shown. */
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

static int append_formatted(struct buffer *out, const char *format, const char *secret,
                            struct error *err)
{
    for (const char *mark; (mark = strstr(format, "{}")); format = mark + 2) {
        if (buffer_printf(out, err, "%.*s%s", (int)(mark - format), format, secret) < 0)
            return -1;
    }
    return buffer_printf(out, err, "%s", format);
}

static int append_basic(struct buffer *out, const char *user, const char *secret,
                        struct buffer *patterns, struct error *err)
{
    SCOPED_BUFFER struct buffer pair = {0};
    SCOPED_BUFFER struct buffer encoded = {0};

    if (buffer_printf(&pair, err, "%s:%s", user, secret) < 0 ||
        base64_append(&encoded, pair.data, pair.size, err) < 0 ||
        scrub_add(patterns, encoded.data, err) < 0)
        return -1;
    return buffer_printf(out, err, "Basic %s", encoded.data);
}

/* NULL if the rule has none. */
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
    if (upstream_fetch_secret(session, route, &answer, err) < 0 ||
        scrub_add(&patterns, answer.text, err) < 0 ||
        (user ? append_basic(&credential->value, user, answer.text, &patterns, err)
              : append_formatted(&credential->value, format, answer.text, err)) < 0)
        return -1;
    return remember(secret, &patterns, err);
}

static int learn(struct session *session, const struct route *route, struct error *err)
{
    struct credential unsent = {0};

    pthread_mutex_lock(&lock);
    const bool known = find_sent(secret_of(session->plan, route->rule));
    pthread_mutex_unlock(&lock);
    const int status = known ? 0 : credential_make(session, route, NULL, &unsent, err);
    buffer_free(&unsent.value);
    return status;
}

int credential_watch(struct session *session, const struct endpoint *endpoint,
                     struct exchange_terms *terms, struct error *err)
{
    struct route route = {.endpoint = *endpoint};
    bool gets_any = false;

    for (json_object *rule; (rule = plan_rule(session->plan, route.rule)); route.rule++) {
        if (!json_get_text(rule, "secret") ||
            !host_covers(json_get_text(rule, "host"), endpoint->host))
            continue;
        const uint16_t port = (uint16_t)plan_number(rule, "port");
        route.endpoint.port = port ? port : HTTPS_PORT;
        if (learn(session, &route, err) < 0)
            return -1;
        gets_any = true;
    }
    if (gets_any && append_patterns(terms, err) < 0)
        return -1;
    terms->lasting = terms->patterns.size;
    return 0;
}

int credential_refresh(struct exchange_terms *terms, struct error *err)
{
    if (terms->edition == 0 || terms->edition == edition)
        return 0;
    terms->patterns.size = terms->lasting;
    return append_patterns(terms, err);
}
