/* Reads secrets from their sources, and again when they expire. */
#include <ctype.h>
#include <pthread.h>
#include <string.h>

#include "vmm/base/aws_key.h"
#include "vmm/base/calendar.h"
#include "vmm/base/memory.h"
#include "vmm/base/pasted.h"
#include "vmm/egress/gateway/gateway.h"
#include "vmm/egress/gateway/identity_keys.h"
#include "vmm/egress/scrub.h"

/* Identity tokens cannot be revoked, so this is how long one can outlive a sandbox that ends early.
 * A token is replaced at half this age, so each request gets one with at least 15 s left. */
#define TOKEN_LIFE (30 * SECOND)
/* What a token is exchanged for expires too, so it is renewed even if the policy has no "ttl". */
#define EXCHANGE_TTL (300 * SECOND)
/* An AWS key is renewed this long before its Expiration, or at half its life if that is later. */
#define EXPIRY_MARGIN (300 * SECOND)
/* After a command fails, or gives a key that has expired, it is not run again for this long. Each
 * of the guest's requests would otherwise be a login. */
#define COMMAND_PAUSE (5 * SECOND)

struct secret {
    const char *name;
    json_object *source;
    pthread_mutex_t lock;
    char value[SECRET_SIZE_MAX + 1];
    int64_t expiry;         /* in wall-clock time, which advances while the host is suspended */
    int64_t key_expiration; /* an AWS key's own, or else 0 */
    bool failed;            /* whether the latest reading did */
    struct error failure;
    struct secret *next;
};

static struct secret *secrets;
static json_object *context;

/* Whether the secret is an identity token itself, rather than what a command gets for one. */
static bool is_token(json_object *source)
{
    return json_get_text(source, "from_identity") &&
           json_length(json_get(source, "from_command", json_type_array)) == 0;
}

/* How long a value is used before it is read again, or 0 for ever. */
static int64_t time_to_live(json_object *source)
{
    const int64_t stated = plan_number(source, "ttl");

    if (is_token(source))
        return TOKEN_LIFE / 2;
    return !stated && json_get_text(source, "from_identity") ? EXCHANGE_TTL : stated;
}

static int read_source(const struct secret *secret, int64_t sandbox_end, struct buffer *out,
                       struct error *err)
{
    const char *variable = json_get_text(secret->source, "from_env");
    const char *file = json_get_text(secret->source, "from_file");
    const char *audience = json_get_text(secret->source, "from_identity");

    if (variable) {
        const char *value = getenv(variable);
        if (!value)
            return fail(err, ERROR_HOST_ERROR, "the variable %s is not set", variable);
        buffer_printf(out, "%s", value);
        return 0;
    }
    if (file)
        return buffer_read_file(out, file, SECRET_SOURCE_MAX, err);
    SCOPED_BUFFER struct buffer token = {0};
    const int64_t expiry = MIN(sandbox_end, calendar_now() + TOKEN_LIFE);
    if (is_token(secret->source))
        return identity_sign(context, audience, expiry, out, err);
    if (audience && identity_sign(context, audience, expiry, &token, err) < 0)
        return -1;
    return command_mint(secret->source, secret->name, context, &token, out, err);
}

static int store_value(struct secret *secret, struct buffer *text, struct error *err)
{
    const size_t size = pasted_clean(text->data, text->size);

    if (size == 0)
        return fail(err, ERROR_HOST_ERROR, "it is empty");
    if (size < SCRUB_LENGTH_MIN)
        return fail(err, ERROR_HOST_ERROR,
                    "it is under %d bytes long, too short to mask in responses: use a longer one",
                    SCRUB_LENGTH_MIN);
    if (size > SECRET_SIZE_MAX)
        return fail(err, ERROR_TOO_LARGE, "it is over %d bytes long", SECRET_SIZE_MAX);
    for (size_t i = 0; i < size; i++) {
        if (iscntrl((unsigned char)text->data[i]))
            return fail(err, ERROR_HOST_ERROR, "it is not one line of text, as a header needs");
    }
    *(char *)mempcpy(secret->value, text->data, size) = '\0';
    return 0;
}

static int read_value(struct secret *secret, int64_t sandbox_end, int64_t pause, struct error *err)
{
    SCOPED_BUFFER struct buffer text = {0};
    const int64_t ttl = time_to_live(secret->source);
    const int64_t now = calendar_now();
    int64_t expiration = NO_DEADLINE;

    if (read_source(secret, sandbox_end, &text, err) < 0 ||
        (json_get_flag(secret->source, "aws") &&
         aws_key_compact(&text, json_get_text(secret->source, "from_env"), &expiration, err) < 0) ||
        store_value(secret, &text, err) < 0)
        return fail_within(err, "cannot read the secret '%s'", secret->name);
    secret->expiry = ttl ? now + ttl : NO_DEADLINE;
    secret->key_expiration = expiration == NO_DEADLINE ? 0 : expiration;
    if (expiration != NO_DEADLINE) {
        const int64_t due = expiration - MIN(EXPIRY_MARGIN, (expiration - now) / 2);
        const int64_t earliest = calendar_now() + pause;
        secret->expiry = MIN(secret->expiry, MAX(due, earliest));
    }
    return 0;
}

/* A key that has not yet expired stays in use while it cannot be renewed. */
static int renew(struct secret *secret, int64_t sandbox_end, struct error *err)
{
    const int64_t pause =
        json_length(json_get(secret->source, "from_command", json_type_array)) ? COMMAND_PAUSE : 0;

    if (calendar_now() >= secret->expiry) {
        secret->failed = read_value(secret, sandbox_end, pause, &secret->failure) < 0;
        if (secret->failed)
            secret->expiry = calendar_now() + pause;
    }
    if (!secret->failed || calendar_now() < secret->key_expiration)
        return 0;
    *err = secret->failure;
    return -1;
}

static int check_identity_key(struct error *err)
{
    SCOPED_IDENTITY_KEY struct identity_key key = {0};

    return identity_key_load(&key, err);
}

int secrets_load(json_object *settings, struct error *err)
{
    context = settings;
    json_object_object_foreach (json_get(settings, "sources", json_type_object), name, source) {
        struct secret *secret = memory_new(1, sizeof(*secret));
        *secret = (struct secret){name, source, PTHREAD_MUTEX_INITIALIZER, .next = secrets};
        secrets = secret;
        if (json_get_flag(json_get(settings, "lazy", json_type_object), name))
            continue;
        /* A token is not signed until its first use, when the sandbox's end time is known. */
        if ((is_token(source) ? check_identity_key(err) : renew(secret, NO_DEADLINE, err)) < 0)
            return -1;
    }
    return 0;
}

int secrets_get(const char *name, int64_t sandbox_end, char value[SECRET_SIZE_MAX + 1],
                struct error *err)
{
    struct secret *secret = secrets;

    while (secret && strcmp(secret->name, name) != 0)
        secret = secret->next;
    if (!secret)
        return fail(err, ERROR_INTERNAL, "the plan lacks the secret '%s'", name);
    pthread_mutex_lock(&secret->lock);
    const int status = renew(secret, sandbox_end, err);
    if (status == 0)
        memcpy(value, secret->value, strlen(secret->value) + 1);
    pthread_mutex_unlock(&secret->lock);
    return status;
}
