#include "vmm/base/aws_key.h"

#include <ctype.h>
#include <string.h>

#include "vmm/base/calendar.h"
#include "vmm/base/json.h"
#include "vmm/base/memory.h"
#include "vmm/base/pasted.h"

/* The broker masks nothing shorter. */
#define PART_LENGTH_MIN 4

void aws_key_free(struct aws_key *key)
{
    free(key->id);
    free(key->secret);
    free(key->token);
    *key = (struct aws_key){0};
}

/* Returns NULL for no text, or only blanks. */
static char *copy_part(const char *text)
{
    size_t size = text ? strlen(text) : 0;
    const char *start = text ? pasted_trim(text, &size) : NULL;

    return size ? text_copy_n(start, size) : NULL;
}

static bool is_usable(const char *part)
{
    size_t length = 0;

    while (part && isgraph((unsigned char)part[length]))
        length++;
    return length >= PART_LENGTH_MIN && !part[length];
}

static int check_parts(const struct aws_key *key, struct error *err)
{
    if (!is_usable(key->id) || !is_usable(key->secret) || (key->token && !is_usable(key->token)))
        return fail(err, ERROR_HOST_ERROR,
                    "its AccessKeyId, SecretAccessKey and any SessionToken must each be a word of "
                    "%d or more characters",
                    PART_LENGTH_MIN);
    return 0;
}

int aws_key_parse(const char *text, size_t size, struct aws_key *key, struct error *err)
{
    SCOPED_JSON json_object *whole = json_parse_object(text, size, err);
    /* STS wraps the same members. */
    json_object *inner = json_get(whole, "Credentials", json_type_object);
    json_object *parts = inner ? inner : whole;
    const char *expiration = json_get_text(parts, "Expiration");

    if (!whole)
        return fail(err, ERROR_HOST_ERROR,
                    "it is not JSON with AccessKeyId and SecretAccessKey, as `aws configure "
                    "export-credentials` prints");
    *key = (struct aws_key){copy_part(json_get_text(parts, "AccessKeyId")),
                            copy_part(json_get_text(parts, "SecretAccessKey")),
                            copy_part(json_get_text(parts, "SessionToken")), NO_DEADLINE};
    if (expiration && !calendar_parse(expiration, &key->expiry))
        return fail(err, ERROR_HOST_ERROR, "its Expiration is not a time as in RFC 3339");
    return check_parts(key, err);
}

static int read_environment(const char *secret, struct aws_key *key, struct error *err)
{
    *key = (struct aws_key){copy_part(getenv("AWS_ACCESS_KEY_ID")), copy_part(secret),
                            copy_part(getenv("AWS_SESSION_TOKEN")), NO_DEADLINE};
    if (!key->id)
        return fail(err, ERROR_HOST_ERROR, "the variable AWS_ACCESS_KEY_ID is not set");
    return check_parts(key, err);
}

int aws_key_compact(struct buffer *text, bool variable, int64_t *expiry, struct error *err)
{
    SCOPED(aws_key_free) struct aws_key key = {0};
    SCOPED_JSON json_object *line = json_new_object();

    text->size = pasted_clean(text->data, text->size);
    buffer_append(text, "", 0);
    if ((variable && *text->data != '{' ? read_environment(text->data, &key, err)
                                        : aws_key_parse(text->data, text->size, &key, err)) < 0)
        return -1;
    json_set_text(line, "AccessKeyId", key.id);
    json_set_text(line, "SecretAccessKey", key.secret);
    json_set_text(line, "SessionToken", key.token);
    text->size = 0;
    buffer_printf(text, "%s", json_format(line, false, NULL));
    *expiry = key.expiry;
    return 0;
}
