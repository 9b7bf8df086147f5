#include "vmm/server/api/e2b/access.h"

#include <openssl/crypto.h>
#include <poll.h>
#include <string.h>

#include "vmm/base/base64.h"
#include "vmm/base/calendar.h"
#include "vmm/base/fd.h"
#include "vmm/base/memory.h"
#include "vmm/base/thread.h"
#include "vmm/server/api/e2b/members.h"
#include "vmm/server/sandboxes.h"

#define SIGNATURE_PREFIX "v1_"
/* Searches that find nothing may hold the table of sessions for one part in this many of the time.
 */
#define SEARCH_PARTS 4
#define SEARCH_WAIT_MAX (5 * SECOND)

static pthread_mutex_t search_mutex = PTHREAD_MUTEX_INITIALIZER;
static int64_t next_search_at;
static int64_t search_interval; /* from the time that the last fruitless search took */

/* Returns 1 with the session's id, or 0. Anybody can ask for this search, which reads every session
 * under the table's lock, so searches are spaced out. One that succeeds gives its time back. */
static int search(const struct exchange *x, bool (*matches)(json_object *, const void *),
                  const void *wanted, char id[SANDBOX_ID_SIZE], struct error *err)
{
    pthread_mutex_lock(&search_mutex);
    const int64_t interval = search_interval;
    const int64_t turn = MAX(next_search_at, clock_now());
    const bool is_far_off = turn > clock_now() + SEARCH_WAIT_MAX;
    next_search_at = is_far_off ? turn : turn + interval;
    pthread_mutex_unlock(&search_mutex);

    if (is_far_off)
        return fail(err, ERROR_OVERLOADED,
                    "over 5 s of requests that name no sandbox are waiting: try again shortly");
    if (fd_wait(exchange_gone(x), POLLIN, turn) == 0)
        return fail(err, ERROR_CLIENT_GONE, "the client has gone");
    const int64_t began = clock_read(CLOCK_THREAD_CPUTIME_ID);
    const bool found = sessions_search(matches, wanted, id);
    HOLD(&search_mutex);
    if (found)
        next_search_at -= interval;
    else
        search_interval = SEARCH_PARTS * (clock_read(CLOCK_THREAD_CPUTIME_ID) - began);
    return found;
}

static bool is_token(const char *given, const char *token)
{
    return given && token && strlen(given) == strlen(token) &&
           !CRYPTO_memcmp(given, token, strlen(token));
}

static bool has_access_token(json_object *index, const void *token)
{
    return is_token(token, json_get_text(index, "access_token"));
}

static int open_running(struct session *session, const char *id, struct error *err)
{
    if (sessions_open(session, id, err) < 0)
        return err->code == ERROR_NOT_FOUND ? fail_ended(err) : -1;
    return session->entry.state == SANDBOX_RUNNING || session->entry.wakes ? 0 : fail_ended(err);
}

/* For a request that has proved its right to the session. */
static int enter(struct http_call *call, struct session *session, struct error *err)
{
    if (front_identify(call, session->tenant, err) < 0)
        return -1;
    if (sandboxes_wake_for(exchange_peer(call->x), exchange_gone(call->x), session, err) < 0)
        return err->code == ERROR_NOT_FOUND ? fail_ended(err) : -1;
    return session->entry.state == SANDBOX_RUNNING ? 0 : fail_ended(err);
}

static int fail_no_token(struct error *err)
{
    return fail(err, ERROR_UNAUTHORIZED, "this needs the sandbox's token in X-Access-Token");
}

int access_by_token(struct http_call *call, const char *port, struct session *session,
                    struct error *err)
{
    const char *id = exchange_header(call->x, "E2b-Sandbox-Id");
    const char *asked = exchange_header(call->x, "E2b-Sandbox-Port");
    const char *token = exchange_header(call->x, "X-Access-Token");
    const char *traffic = exchange_header(call->x, "E2B-Traffic-Access-Token");
    char found[SANDBOX_ID_SIZE];

    if (asked && strcmp(asked, port) != 0)
        return fail(err, ERROR_NOT_SUPPORTED, "this route is on the sandbox's port %s", port);
    /* Old SDKs name no sandbox for /files and /health. */
    if (!id && !token)
        return fail_no_token(err);
    const int named = id ? 1 : search(call->x, has_access_token, token, found, err);
    if (named <= 0)
        return named < 0 ? -1 : fail_ended(err);
    if (open_running(session, id ? id : found, err) < 0)
        return -1;
    if (!has_access_token(session->index, token) &&
        (strcmp(port, INTERPRETER_PORT) != 0 ||
         !is_token(traffic, json_get_text(session->index, "traffic_token"))))
        return fail_no_token(err);
    return enter(call, session, err);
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

static bool is_signer(json_object *index, const void *wanted)
{
    const struct signature *signature = wanted;
    const char *token = json_get_text(index, "access_token");
    struct sha256 hash = signature->prefix;

    if (!token)
        return false;
    sha256_add(&hash, token, strlen(token));
    if (signature->expiry) {
        sha256_add(&hash, ":", 1);
        sha256_add(&hash, signature->expiry, strlen(signature->expiry));
    }
    return !CRYPTO_memcmp(sha256_end(&hash).bytes, signature->claimed.data, SHA256_SIZE);
}

/* Returns as search() does. */
static int find_signer(const struct exchange *x, const char *given, const char *operation,
                       const char *expiry, char id[SANDBOX_ID_SIZE], struct error *err)
{
    const size_t skipped = strlen(SIGNATURE_PREFIX);
    const char *user = exchange_query(x, "username");
    struct signature signature = {.expiry = expiry};
    struct error ignored;

    /* With a colon in the user's name, one signature could be read as that of another request. */
    if (strncmp(given, SIGNATURE_PREFIX, skipped) != 0 || (user && strchr(user, ':')))
        return 0;
    sha256_begin(&signature.prefix);
    hash_field(&signature.prefix, exchange_query(x, "path"));
    hash_field(&signature.prefix, operation);
    hash_field(&signature.prefix, user);
    const bool valid = base64_decode(&signature.claimed, given + skipped, strlen(given + skipped),
                                     &ignored) == 0 &&
                       signature.claimed.size == SHA256_SIZE;
    const int found = valid ? search(x, is_signer, &signature, id, err) : 0;
    buffer_free(&signature.claimed);
    return found;
}

int access_to_file(struct http_call *call, const char *operation, struct session *session,
                   struct error *err)
{
    const char *given = exchange_query(call->x, "signature");
    const char *expiry = exchange_query(call->x, "signature_expiration");
    char id[SANDBOX_ID_SIZE];
    int64_t seconds;

    if (!given)
        return access_by_token(call, ENVD_PORT, session, err);
    if (expiry && (!digits_parse(expiry, INT64_MAX, &seconds) || seconds < calendar_now() / SECOND))
        return fail(err, ERROR_UNAUTHORIZED, "signature is already expired");
    const int found = find_signer(call->x, given, operation, expiry, id, err);
    if (found < 0)
        return -1;
    if (!found || open_running(session, id, err) < 0)
        return fail(err, ERROR_UNAUTHORIZED, "the signature is wrong, or its sandbox has ended");
    return enter(call, session, err);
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
    if (text.size > 0 && *text.data != ':')
        *user = text_copy_n(text.data, strcspn(text.data, ":"));
    return 0;
}
