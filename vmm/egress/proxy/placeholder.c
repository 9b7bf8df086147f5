#include "vmm/egress/proxy/placeholder.h"

#include <ctype.h>
#include <string.h>

#include "vmm/base/base64.h"
#include "vmm/base/memory.h"
#include "vmm/egress/proxy/http.h"
#include "vmm/egress/scrub.h"

/* The most text that may surround a placeholder: a scheme, a user's name. With more, a guest could
 * push the secret to where a server cuts its echo short, and a part of a secret is not masked. */
#define SURROUNDINGS_MAX 256
/* Some clients send their key twice. None sends it more often than this. */
#define HEADERS_MAX 4
#define BASIC "Basic "

/* Whether servers take a credential from this header. They may store or show any other. Many of
 * those end in "key" or "token" too, such as Idempotency-Key and an object's metadata. */
static bool is_credential_header(const char *name)
{
    static const char *const endings[] = {
        "auth", "authentication", "authorization", "credential", "credentials",   "jwt",
        "key",  "password",       "secret",        "token",      "honeycombteam", "jfrogartapi"};
    static const char *const stored[] = {
        "blob",       "cache",     "continuation", "correlation", "csrf",      "dedup",
        "encryption", "idempoten", "lease",        "locktoken",   "message",   "meta",
        "next",       "object",    "ordering",     "pagetoken",   "partition", "propert",
        "public",     "request",   "routing",      "shard",       "surrogate", "synctoken",
        "tagging",    "trace",     "websocket",    "xsrf"};
    SCOPED_FREE char *letters = memory_new(1, strlen(name) + 1);
    size_t length = 0;
    bool found = false;

    for (; *name; name++) {
        if (isalnum((unsigned char)*name))
            letters[length++] = (char)tolower((unsigned char)*name);
    }
    for (size_t i = 0; i < ARRAY_LEN(endings); i++)
        found |= length >= strlen(endings[i]) &&
                 !strcmp(letters + length - strlen(endings[i]), endings[i]);
    for (size_t i = 0; i < ARRAY_LEN(stored); i++)
        found &= !strstr(letters, stored[i]);
    return found;
}

static char *encode(const char *text)
{
    struct buffer encoded = {0};

    base64_append(&encoded, text, strlen(text));
    return encoded.data;
}

char *placeholder_encode_basic(const char *user, const char *password)
{
    SCOPED_FREE char *pair = text_format("%s:%s", user, password);

    return encode(pair);
}

/* These two return NULL unless `text` holds the placeholder. */
static char *replace_plain(const char *text, const char *placeholder, const char *value)
{
    const char *found = strstr(text, placeholder);

    if (!found || strlen(text) > strlen(placeholder) + SURROUNDINGS_MAX)
        return NULL;
    return text_format("%.*s%s%s", (int)(found - text), text, value, found + strlen(placeholder));
}

static char *replace_basic(const char *text, const char *placeholder, const char *value,
                           struct buffer *patterns)
{
    SCOPED_BUFFER struct buffer pair = {0};
    struct error ignored;

    if (strncasecmp(text, BASIC, strlen(BASIC)) != 0 ||
        base64_decode(&pair, text + strlen(BASIC), strlen(text) - strlen(BASIC), &ignored) < 0 ||
        pair.size == 0 || strlen(pair.data) != pair.size)
        return NULL;
    SCOPED_FREE char *replaced = replace_plain(pair.data, placeholder, value);
    if (!replaced)
        return NULL;
    SCOPED_FREE char *encoded = encode(replaced);
    scrub_add(patterns, encoded);
    return text_format(BASIC "%s", encoded);
}

/* The value of the secret's own header, as its policy gives it or by default. */
static char *format_value(json_object *secret, const char *header, const char *value)
{
    const char *user = json_get_text(secret, "basic_user");
    const char *format = json_get_text(secret, "format");
    struct buffer out = {0};

    if (user) {
        SCOPED_FREE char *encoded = placeholder_encode_basic(user, value);
        return text_format(BASIC "%s", encoded);
    }
    if (!format)
        format = strcasecmp(header, "Authorization") ? "{}" : "Bearer {}";
    for (const char *mark; (mark = strstr(format, "{}")); format = mark + 2)
        buffer_printf(&out, "%.*s%s", (int)(mark - format), format, value);
    buffer_printf(&out, "%s", format);
    return out.data;
}

void placeholder_replace(json_object *secret, const char *value, struct buffer *fields,
                         struct buffer *patterns)
{
    const char *placeholder = json_get_text(secret, "placeholder");
    const char *named = json_get_text(secret, "header");
    const char *own = named ? named : "Authorization";
    const bool has_form = json_get_text(secret, "format") || json_get_text(secret, "basic_user");
    SCOPED_BUFFER struct buffer given = *fields;
    size_t followed = 0;
    bool followed_own = false;

    *fields = (struct buffer){0};
    for (const char *name = NULL; (name = http_next(&given, name));) {
        const bool is_own = !strcasecmp(name, own);
        const char *text = http_value(name);
        SCOPED_FREE char *replaced = NULL;

        if (followed < HEADERS_MAX && (is_own ? !has_form : is_credential_header(name)) &&
            !(replaced = replace_basic(text, placeholder, value, patterns)))
            replaced = replace_plain(text, placeholder, value);
        http_add(fields, name, replaced ? replaced : text);
        followed += replaced != NULL;
        followed_own |= replaced && is_own;
    }
    if (followed == 0 || has_form || (named && !followed_own)) {
        SCOPED_FREE char *formatted = format_value(secret, own, value);
        http_set(fields, own, formatted);
    }
}
