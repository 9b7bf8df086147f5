/* Reads secrets from their sources, and again when they expire. */
#include <ctype.h>
#include <pthread.h>
#include <string.h>

#include "vmm/base/calendar.h"
#include "vmm/base/pasted.h"
#include "vmm/egress/gateway/gateway.h"
#include "vmm/egress/gateway/identity_keys.h"
#include "vmm/egress/scrub.h"

/* Tokens cannot be revoked, so this is how long one can outlive a task that ends early. A token is
 * replaced at half this age, so each request's has at least 15 s left. */
#define TOKEN_LIFE (30 * SECOND)

struct held {
    const char *name;
    json_object *source;
    pthread_mutex_t lock;
    char value[SECRET_SIZE_MAX + 1];
    int64_t expiry; /* on the calendar, which runs on while the host sleeps */
    struct held *next;
};

static struct held *all;
static json_object *context;

static int read_source(const struct held *held, int64_t sandbox_end, struct buffer *out,
                       struct error *err)
{
    const char *variable = json_get_text(held->source, "from_env");
    const char *file = json_get_text(held->source, "from_file");
    const char *audience = json_get_text(held->source, "from_identity");

    if (variable) {
        const char *value = getenv(variable);
        return value ? buffer_printf(out, err, "%s", value)
                     : fail(err, ERROR_HOST_ERROR, "the variable %s is not set", variable);
    }
    if (file)
        return buffer_read_file(out, file, SECRET_SOURCE_MAX, err);
    if (audience) {
        const int64_t latest = calendar_now() + TOKEN_LIFE;
        return identity_sign(context, audience, MIN(sandbox_end, latest), out, err);
    }
    return command_mint(held->source, held->name, context, out, err);
}

static int keep(struct held *held, struct buffer *text, struct error *err)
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
    *(char *)mempcpy(held->value, text->data, size) = '\0';
    return 0;
}

static int renew(struct held *held, int64_t sandbox_end, struct error *err)
{
    SCOPED_BUFFER struct buffer text = {0};
    const int64_t ttl = json_get_text(held->source, "from_identity")
                            ? TOKEN_LIFE / 2
                            : plan_number(held->source, "ttl");
    const int64_t now = calendar_now();

    if (now < held->expiry)
        return 0;
    if (read_source(held, sandbox_end, &text, err) < 0 || keep(held, &text, err) < 0)
        return fail_within(err, "cannot read the secret '%s'", held->name);
    held->expiry = ttl ? now + ttl : NO_DEADLINE;
    return 0;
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
        struct held *held = malloc(sizeof(*held));
        if (!held)
            return fail_memory(err);
        *held = (struct held){name, source, PTHREAD_MUTEX_INITIALIZER, .next = all};
        all = held;
        /* A token waits for its first use, when the task's end is known. */
        if ((json_get_text(source, "from_identity") ? check_identity_key(err)
                                                    : renew(held, 0, err)) < 0)
            return -1;
    }
    return 0;
}

int secrets_get(const char *name, int64_t sandbox_end, char value[SECRET_SIZE_MAX + 1],
                struct error *err)
{
    struct held *held = all;

    while (held && strcmp(held->name, name) != 0)
        held = held->next;
    if (!held)
        return fail(err, ERROR_INTERNAL, "the plan lacks the secret '%s'", name);
    pthread_mutex_lock(&held->lock);
    const int status = renew(held, sandbox_end, err);
    if (status == 0)
        memcpy(value, held->value, strlen(held->value) + 1);
    pthread_mutex_unlock(&held->lock);
    return status;
}
