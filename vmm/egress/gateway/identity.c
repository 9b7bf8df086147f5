/* Workload identity: JSON Web Tokens (RFC 7519) signed with RS256, which every verifier takes. */
#include "vmm/base/base64.h"
#include "vmm/base/calendar.h"
#include "vmm/base/random.h"
#include "vmm/egress/gateway/gateway.h"
#include "vmm/egress/gateway/identity_keys.h"

/* A caller of the server is identified by its API key, and any other by its user on this host. */
static void add_caller_claims(json_object *claims, json_object *caller)
{
    static const char *const names[] = {"key", "key_id", "user"};

    for (size_t i = 0; i < ARRAY_LEN(names); i++) {
        const char *value = json_get_text(caller, names[i]);
        if (value)
            json_set_text(claims, names[i], value);
    }
}

static void append_claims(struct buffer *token, json_object *settings, const char *audience,
                          int64_t expiry)
{
    static const char *const copied[] = {"id", "tool", "image", "image_digest"};
    json_object *context = json_get(settings, "context", json_type_object);
    const char *tool = json_get_text(context, "tool");
    const char *task = json_get_text(context, "task");
    SCOPED_JSON json_object *claims = json_new_object();
    SCOPED_BUFFER struct buffer subject = {0};
    char unique[33];
    size_t size;

    random_hex(unique, sizeof(unique) - 1);
    buffer_printf(&subject, "%s%s", tool ? "tool:" : "run", tool ? tool : "");
    json_set_text(claims, "iss", json_get_text(settings, "issuer"));
    json_set_text(claims, "sub", subject.data);
    json_set_text(claims, "aud", audience);
    json_set_int(claims, "iat", calendar_now() / SECOND);
    json_set_int(claims, "exp", expiry / SECOND);
    json_set_text(claims, "jti", unique);
    json_set_text(claims, "task", task ? task : json_get_text(context, "id"));
    for (size_t i = 0; i < ARRAY_LEN(copied); i++)
        json_set_text(claims, copied[i], json_get_text(context, copied[i]));
    add_caller_claims(claims, json_get(context, "caller", json_type_object));
    const char *text = json_format(claims, false, &size);
    base64url_append(token, text, size);
}

int identity_sign(json_object *settings, const char *audience, int64_t expiry, struct buffer *token,
                  struct error *err)
{
    SCOPED_IDENTITY_KEY struct identity_key key = {0};
    SCOPED_JSON json_object *header = json_new_object();
    unsigned char signature[IDENTITY_KEY_BYTES_MAX];
    size_t length = sizeof(signature);
    size_t size;

    if (identity_key_load(&key, err) < 0)
        return -1;
    json_set_text(header, "alg", "RS256");
    json_set_text(header, "kid", json_get_text(key.public, "kid"));
    json_set_text(header, "typ", "JWT");
    const char *text = json_format(header, false, &size);
    base64url_append(token, text, size);
    buffer_append(token, ".", 1);
    append_claims(token, settings, audience, expiry);
    EVP_MD_CTX *signer = EVP_MD_CTX_new();
    const bool made =
        signer && EVP_DigestSignInit(signer, NULL, EVP_sha256(), NULL, key.private) > 0 &&
        EVP_DigestSign(signer, signature, &length, (unsigned char *)token->data, token->size) > 0;
    EVP_MD_CTX_free(signer);
    if (!made)
        return fail(err, ERROR_HOST_ERROR, "cannot sign a token");
    buffer_append(token, ".", 1);
    base64url_append(token, signature, length);
    return 0;
}
