#include "vmm/server/api/e2b/access.h"

#include <openssl/crypto.h>
#include <string.h>

#include "vmm/base/base64.h"
#include "vmm/base/calendar.h"
#include "vmm/server/api/e2b/members.h"

#define SIGNATURE_PREFIX "v1_"

static bool is_token(const char *given, const char *token)
{
    return given && strlen(given) == strlen(token) && !CRYPTO_memcmp(given, token, strlen(token));
}

static bool has_access_token(const struct e2b_sandbox *sandbox, const void *token)
{
    return is_token(token, sandbox->access_token);
}

static struct e2b_sandbox *admit(struct http_call *call, struct e2b_sandbox *sandbox)
{
    if (sandbox)
        call->tenant = tenant_hold(sandbox->tenant);
    return sandbox;
}

struct e2b_sandbox *access_by_token(struct http_call *call, const char *port, struct error *err)
{
    const char *id = exchange_header(call->x, "E2b-Sandbox-Id");
    const char *asked = exchange_header(call->x, "E2b-Sandbox-Port");
    const char *token = exchange_header(call->x, "X-Access-Token");
    const char *traffic = exchange_header(call->x, "E2B-Traffic-Access-Token");

    if (asked && strcmp(asked, port) != 0) {
        error_set(err, ERROR_NOT_SUPPORTED,
                  "mayfly does not forward requests to a sandbox's ports");
        return NULL;
    }
    /* Old SDKs name no sandbox for /files and /health. */
    SCOPED_E2B_SANDBOX struct e2b_sandbox *sandbox =
        id ? e2b_sandbox_find_id(id) : e2b_sandbox_find(has_access_token, token);
    if (sandbox && (has_access_token(sandbox, token) ||
                    (!strcmp(port, INTERPRETER_PORT) && is_token(traffic, sandbox->traffic_token))))
        return admit(call, TAKE(sandbox));
    if (sandbox || (!id && !token))
        error_set(err, ERROR_UNAUTHORIZED, "this needs the sandbox's token in X-Access-Token");
    else
        error_set(err, ERROR_SESSION_ENDED, "the session has ended");
    return NULL;
}

/* The SHA-256 of PATH:OPERATION:USER:TOKEN, and :EXPIRY if there is one. */
struct signature {
    struct sha256 prefix;
    const char *expiry;
    struct buffer claimed;
};

static void hash_field(struct sha256 *hash, const char *text)
{
    sha256_add(hash, text ? text : "", text ? strlen(text) : 0);
    sha256_add(hash, ":", 1);
}

static bool is_signer(const struct e2b_sandbox *sandbox, const void *wanted)
{
    const struct signature *signature = wanted;
    struct sha256 hash = signature->prefix;

    sha256_add(&hash, sandbox->access_token, strlen(sandbox->access_token));
    if (signature->expiry) {
        sha256_add(&hash, ":", 1);
        sha256_add(&hash, signature->expiry, strlen(signature->expiry));
    }
    return !CRYPTO_memcmp(sha256_end(&hash).bytes, signature->claimed.data, SHA256_SIZE);
}

static struct e2b_sandbox *find_signer(const struct exchange *x, const char *given,
                                       const char *operation, const char *expiry)
{
    const size_t skipped = strlen(SIGNATURE_PREFIX);
    const char *user = exchange_query(x, "username");
    struct signature signature = {.expiry = expiry};
    struct error ignored;

    /* With a colon in the user's name, one signature could be read as that of another request. */
    if (strncmp(given, SIGNATURE_PREFIX, skipped) != 0 || (user && strchr(user, ':')))
        return NULL;
    sha256_begin(&signature.prefix);
    hash_field(&signature.prefix, exchange_query(x, "path"));
    hash_field(&signature.prefix, operation);
    hash_field(&signature.prefix, user);
    const bool valid = base64_decode(&signature.claimed, given + skipped, strlen(given + skipped),
                                     &ignored) == 0 &&
                       signature.claimed.size == SHA256_SIZE;
    struct e2b_sandbox *sandbox = valid ? e2b_sandbox_find(is_signer, &signature) : NULL;
    buffer_free(&signature.claimed);
    return sandbox;
}

struct e2b_sandbox *access_to_file(struct http_call *call, const char *operation, struct error *err)
{
    const char *given = exchange_query(call->x, "signature");
    const char *expiry = exchange_query(call->x, "signature_expiration");
    int64_t seconds;

    if (!given)
        return access_by_token(call, ENVD_PORT, err);
    if (expiry &&
        (!digits_parse(expiry, INT64_MAX, &seconds) || seconds < calendar_now() / SECOND)) {
        error_set(err, ERROR_UNAUTHORIZED, "the signature has expired");
        return NULL;
    }
    struct e2b_sandbox *sandbox = find_signer(call->x, given, operation, expiry);
    if (!sandbox)
        error_set(err, ERROR_UNAUTHORIZED, "the signature is wrong, or its sandbox has ended");
    return admit(call, sandbox);
}

int access_user(const struct exchange *x, char **user, struct error *err)
{
    static const char scheme[] = "Basic ";
    const char *header = exchange_header(x, "Authorization");
    SCOPED_BUFFER struct buffer text = {0};

    *user = NULL;
    if (!header || strncasecmp(header, scheme, strlen(scheme)) != 0)
        return 0;
    header += strlen(scheme);
    if (base64_decode(&text, header, strlen(header), err) < 0)
        return fail(err, ERROR_BAD_REQUEST, "the user in the Authorization header is not base64");
    if (text.size > 0 && memchr(text.data, '\0', text.size))
        return fail(err, ERROR_BAD_REQUEST, "the user in the Authorization header holds a NUL");
    if (text.size > 0 && *text.data != ':' &&
        !(*user = strndup(text.data, strcspn(text.data, ":"))))
        return fail_memory(err);
    return 0;
}
