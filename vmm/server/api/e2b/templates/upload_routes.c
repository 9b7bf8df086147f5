/* The SDKs send no API key with an upload, so they are given a signed link. */
#include <inttypes.h>
#include <openssl/crypto.h>
#include <openssl/hmac.h>
#include <string.h>

#include "vmm/base/calendar.h"
#include "vmm/base/fd.h"
#include "vmm/base/memory.h"
#include "vmm/server/api/e2b/lifecycle.h"
#include "vmm/server/api/e2b/members.h"
#include "vmm/server/api/e2b/templates/routes.h"
#include "vmm/server/api/e2b/templates/uploads.h"
#include "vmm/server/origin.h"

#define LINK_SECONDS 3600

/* Signs the route's template and hash. The result is hashed once more, only to get it in hex. */
static struct sha256_digest sign(const struct http_call *call, const struct tenant *tenant,
                                 const char *template, int64_t expires)
{
    SCOPED_FREE char *text =
        text_format("upload %s %" PRId64 " %s", call->parameters[1], expires, template);
    unsigned char code[SHA256_SIZE];

    memory_require(HMAC(EVP_sha256(), tenant->secret, (int)strlen(tenant->secret),
                        (const unsigned char *)text, strlen(text), code, NULL));
    return sha256_of(code, sizeof(code));
}

int uploads_route_link(struct http_call *call, struct error *err)
{
    SCOPED_TEMPLATE_STORE struct template_store store = TEMPLATE_STORE_NONE;
    const char *hash = call->parameters[1];
    const int64_t expires = calendar_now() / SECOND + LINK_SECONDS;

    if (templates_admit(call, err) < 0 || uploads_check_hash(hash, err) < 0)
        return -1;
    SCOPED_JSON json_object *template = templates_open(call, &store, call->parameters[0], err);
    if (!template)
        return -1;
    SCOPED_FD int archive = uploads_open(call->tenant, hash, err);
    if (archive < 0 && err->code != ERROR_NOT_FOUND)
        return -1;
    const char *id = json_get_text(template, "id");
    SCOPED_FREE char *origin = origin_of(call->x);
    SCOPED_FREE char *url =
        text_format("%s/templates/%s/files/%s?key=%s&expires=%" PRId64 "&signature=%s", origin, id,
                    hash, call->tenant->id, expires, sign(call, call->tenant, id, expires).hex);
    json_object *link = json_new_object();
    json_set_flag(link, "present", archive >= 0);
    json_set_text(link, "url", url);
    exchange_reply_json(call->x, 201, link);
    return 0;
}

static int authenticate(struct http_call *call, struct error *err)
{
    const char *given = exchange_query(call->x, "signature") ?: "";
    SCOPED_TENANT struct tenant *tenant = tenants_find(exchange_query(call->x, "key") ?: "");
    int64_t expires = 0;

    if (query_number(call->x, "expires", &expires, err) < 0)
        return -1;
    if (!tenant || expires < calendar_now() / SECOND || strlen(given) != 2 * (size_t)SHA256_SIZE ||
        CRYPTO_memcmp(given, sign(call, tenant, call->parameters[0], expires).hex, strlen(given)))
        return fail(err, ERROR_UNAUTHORIZED, "the upload's link is wrong, or has expired");
    return front_identify(call, tenant, err);
}

int uploads_route_receive(struct http_call *call, struct error *err)
{
    SCOPED_TEMPLATE_STORE struct template_store store = TEMPLATE_STORE_NONE;
    const char *hash = call->parameters[1];
    struct sha256_digest digest;

    if (uploads_check_hash(hash, err) < 0 || authenticate(call, err) < 0 ||
        templates_admit(call, err) < 0)
        return -1;
    SCOPED_JSON json_object *template = templates_open(call, &store, call->parameters[0], err);
    template_store_close(&store);
    if (!template || uploads_receive(call->tenant, hash, call->x, &digest, err) < 0)
        return -1;
    template_note_usage(call->tenant);
    json_object *details = json_new_object();
    json_set_text(details, "files_hash", hash);
    json_set_text(details, "sha256", digest.hex);
    json_set_int(details, "size", (int64_t)exchange_body_size(call->x));
    if (template_audit(call->tenant, exchange_peer(call->x), "upload", template, NULL, details,
                       err) < 0)
        return -1;
    exchange_reply(call->x, 200, NULL, NULL, 0);
    return 0;
}
