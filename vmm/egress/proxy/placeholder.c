#include "vmm/egress/proxy/placeholder.h"

#include <ctype.h>
#include <string.h>

#include "vmm/base/base64.h"
#include "vmm/base/memory.h"
#include "vmm/egress/proxy/http.h"
#include "vmm/egress/scrub.h"

/* The guest chooses what stands beside the secret, so little may. With more, it could push the
 * secret to where a server cuts its echo short, and a part of a secret is not masked. */
#define SCHEME_MAX 16
#define BASIC_OTHER_MAX 64
/* How much of a secret marks a quote that was cut short: half of it, within these bounds. Less
 * would match other keys of the same service, which begin alike. */
#define START_MIN 8U
#define START_MAX 16U
/* Some clients send their key twice. None sends it more often than this. */
#define HEADERS_MAX 4
#define BASIC "Basic "
#define LETTERS "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ"

/* Whether the `size` bytes at `text` are one of the list's words, in any case. */
static bool is_among(const char *text, size_t size, const char *list)
{
    for (size_t length; *list; list += length + (list[length] == ' ')) {
        length = strcspn(list, " ");
        if (length == size && !strncasecmp(text, list, size))
            return true;
    }
    return false;
}

/* Whether servers take a credential from this header. They may store, show or forward any other,
 * and many do so for every name under a prefix, such as X-Amz-Meta- or Upstash-Forward-. So a name
 * must be a kind of credential, or X-KIND, or X-VENDOR-KIND with one word for the vendor, or else
 * be listed whole. */
static bool is_credential_header(const char *name)
{
    static const char kinds[] =
        "access-key access-token api-key api-secret api-token api_key apikey app-key app-token "
        "application-key auth auth-key auth-token authentication authorization client-secret key "
        "secret secret-key subscription-key subscription-token token";
    static const char others[] =
        "cf-access-client-secret cf-access-token cf-aig-authorization circle-token "
        "dd-api-key dd-application-key deploy-token fastly-key helicone-auth job-token "
        "ocp-apim-subscription-key private-token statsig-api-key unstructured-api-key "
        "x-hasura-admin-secret x-honeycomb-team x-jfrog-art-api x-postmark-account-token "
        "x-postmark-server-token xi-api-key";
    static const char not_vendors[] =
        "blob cache continuation correlation csrf custom dedup deduplication encryption forward "
        "forwarded header idempotence idempotency idempotent info label lease lock message meta "
        "metadata next object ordering original page partition prop property public request "
        "routing shard surrogate sync tag trace xsrf";

    if (is_among(name, strlen(name), kinds) || is_among(name, strlen(name), others))
        return true;
    if (strncasecmp(name, "X-", 2) != 0)
        return false;
    const char *vendor = name + 2;
    const char *end = vendor + strspn(vendor, LETTERS "0123456789");
    return is_among(vendor, strlen(vendor), kinds) ||
           (*end == '-' && is_among(end + 1, strlen(end + 1), kinds) &&
            !is_among(vendor, (size_t)(end - vendor), not_vendors));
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

/* Whether a value has the form [SCHEME ][PARAMETER=]PLACEHOLDER, with or without quotes. A server
 * decodes what follows "Basic", and could echo the secret in that form, which is not masked. */
static bool has_known_form(const char *text, const char *found, const char *after)
{
    const size_t scheme = strspn(text, LETTERS "-");

    if (text + scheme < found && text[scheme] == ' ') {
        if (scheme > SCHEME_MAX || strcasestr(text, "Basic"))
            return false;
        text += scheme + 1;
    }
    const bool quoted = found > text && found[-1] == '"';
    const size_t before = (size_t)(found - text) - quoted;
    return !strcmp(after, quoted ? "\"" : "") &&
           (before == 0 || is_among(text, before, "token= key= apikey= api_key="));
}

/* With a user name of the right length, the guest can push the password across the point where a
 * server cuts its quote short. So mask the start of these credentials too, encoded and decoded. */
static void mask_cut_quotes(const char *user, const char *password, const char *encoded,
                            struct buffer *patterns)
{
    SCOPED_FREE char *after_user = text_format(":%s", password);
    const size_t half = MIN(strlen(password) / 2, START_MAX);
    const size_t start = 1 + MAX(half, START_MIN);

    scrub_add_start(patterns, encoded, (strlen(user) + start) * 4 / 3);
    scrub_add_start(patterns, after_user, start);
}

/* These two return NULL unless `text` holds the placeholder where a client would put its key. */
static char *replace_plain(const char *text, const char *placeholder, const char *value)
{
    const char *found = strstr(text, placeholder);

    if (!found || !has_known_form(text, found, found + strlen(placeholder)))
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
        pair.size == 0 || strlen(pair.data) != pair.size ||
        pair.size > strlen(placeholder) + 1 + BASIC_OTHER_MAX)
        return NULL;
    char *password = pair.data;
    const char *user = strsep(&password, ":");
    const bool is_password = password && !strcmp(password, placeholder);
    if (!password || (!is_password && strcmp(user, placeholder) != 0))
        return NULL;
    SCOPED_FREE char *encoded = is_password ? placeholder_encode_basic(user, value)
                                            : placeholder_encode_basic(value, password);
    scrub_add(patterns, encoded);
    if (is_password)
        mask_cut_quotes(user, value, encoded, patterns);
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
    SCOPED_BUFFER struct buffer followed = {0};
    size_t count = 0;

    for (const char *name = NULL;
         !has_form && count < HEADERS_MAX && (name = http_next(fields, name));) {
        if (named ? strcasecmp(name, named) != 0 : !is_credential_header(name))
            continue;
        /* Basic's other half could be the guest's own key, in the header that the policy chose. */
        SCOPED_FREE char *replaced =
            named ? NULL : replace_basic(http_value(name), placeholder, value, patterns);
        if (replaced || (replaced = replace_plain(http_value(name), placeholder, value))) {
            http_add(&followed, name, replaced);
            count++;
        }
    }
    if (count == 0) {
        SCOPED_FREE char *formatted = format_value(secret, own, value);
        http_add(&followed, own, formatted);
    }
    /* With a key of its own in these headers, the guest would send the secret to its own account.
     * Other headers stay, since many services need a second key beside the secret. */
    http_remove(fields, own);
    for (const char *name = NULL; (name = http_next(&followed, name));)
        http_set(fields, name, http_value(name));
}
