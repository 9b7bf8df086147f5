#include "vmm/server/api/e2b/volumes.h"

#include <openssl/crypto.h>
#include <string.h>

#include "vmm/base/memory.h"
#include "vmm/server/api/e2b/members.h"
#include "vmm/server/volumes.h"

#define BEARER "Bearer "

/* KEY_ID/NAME/SECRET, so that the token alone leads to the volume. */
static char *token_of(const struct tenant *tenant, const struct volume *volume)
{
    return text_format("%s/%s/%s", tenant->id, volume->name,
                       json_get_text(volume->record, "token") ?: "");
}

static json_object *describe(const char *id, const char *name)
{
    json_object *about = json_new_object();

    json_set_text(about, "volumeID", id);
    json_set_text(about, "name", name);
    return about;
}

/* The SDKs send a volume's token and files to https://api.DOMAIN, unless $E2B_VOLUME_API_URL is
 * set. With no domain that is E2B's cloud, so name this server, or else a host that cannot exist.
 */
static const char *content_domain(const struct exchange *x)
{
    const char *host = exchange_header(x, "Host") ?: "";

    return strncasecmp(host, "api.", strlen("api.")) ? "set-e2b-volume-api-url.invalid"
                                                     : host + strlen("api.");
}

static int reply_with(const struct http_call *call, unsigned status, const struct volume *volume)
{
    SCOPED_FREE char *token = token_of(call->tenant, volume);
    json_object *about = describe(volume->id, volume->name);

    json_set_text(about, "token", token);
    json_set_text(about, "domain", content_domain(call->x));
    exchange_reply_json(call->x, status, about);
    return 0;
}

int volumes_route_create(struct http_call *call, struct error *err)
{
    SCOPED_JSON json_object *body = front_read_json(call, err);
    SCOPED_VOLUME struct volume volume = VOLUME_NONE;
    const char *name;

    if (!body || member_text(body, "name", &name, err) < 0 ||
        volumes_create(call, name ?: "", 0, &volume, err) < 0)
        return -1;
    return reply_with(call, 201, &volume);
}

int volumes_route_list(struct http_call *call, struct error *err)
{
    SCOPED_JSON json_object *list = volume_list(call->tenant->volume_owner, false, false, err);

    if (!list)
        return -1;
    json_object *answer = json_new_array();
    for (size_t i = 0; i < json_length(list); i++) {
        json_object *each = json_object_array_get_idx(list, i);

        if (json_get_text(each, "id"))
            json_append(answer, describe(json_get_text(each, "id"), json_get_text(each, "name")));
    }
    exchange_reply_json(call->x, 200, answer);
    return 0;
}

static int open_by_id(const struct http_call *call, struct volume *volume, struct error *err)
{
    SCOPED_JSON json_object *list = volume_list(call->tenant->volume_owner, false, false, err);

    for (size_t i = 0; i < json_length(list); i++) {
        json_object *each = json_object_array_get_idx(list, i);

        if (!strcmp(json_get_text(each, "id") ?: "", call->parameters[0]))
            return volume_open(volume, call->tenant->volume_owner, json_get_text(each, "name"),
                               err);
    }
    return list
               ? fail(err, ERROR_NOT_FOUND, "the volume '%.80s' was not found", call->parameters[0])
               : -1;
}

int volumes_route_describe(struct http_call *call, struct error *err)
{
    SCOPED_VOLUME struct volume volume = VOLUME_NONE;

    return open_by_id(call, &volume, err) < 0 ? -1 : reply_with(call, 200, &volume);
}

int volumes_route_remove(struct http_call *call, struct error *err)
{
    SCOPED_VOLUME struct volume volume = VOLUME_NONE;

    if (open_by_id(call, &volume, err) < 0 || volumes_remove(call, NULL, volume.name, err) < 0)
        return -1;
    exchange_reply(call->x, 204, NULL, NULL, 0);
    return 0;
}

int volumes_open_by_token(struct http_call *call, struct volume *volume, struct error *err)
{
    const char *header = exchange_header(call->x, "Authorization") ?: "";
    const char *given = strncasecmp(header, BEARER, strlen(BEARER)) ? "" : header + strlen(BEARER);
    SCOPED_FREE char *parts = text_copy(given);
    char *secret = parts;
    const char *key_id = strsep(&secret, "/");
    const char *name = strsep(&secret, "/");
    SCOPED_TENANT struct tenant *tenant = secret && *secret ? tenants_find(key_id) : NULL;
    SCOPED_FREE char *token = tenant && volume_open(volume, tenant->volume_owner, name, err) == 0
                                  ? token_of(tenant, volume)
                                  : NULL;

    if (!token || strlen(token) != strlen(given) || CRYPTO_memcmp(token, given, strlen(token)) ||
        strcmp(volume->id, call->parameters[0]) != 0)
        return fail(err, ERROR_UNAUTHORIZED,
                    "this needs the volume's token, as 'Authorization: Bearer TOKEN'");
    return front_identify(call, tenant, err);
}

json_object *volumes_read_mounts(json_object *body, struct error *err)
{
    SCOPED_JSON json_object *texts = json_new_array();
    json_object *mounts;

    if (member_of_type(body, "volumeMounts", json_type_array, &mounts, err) < 0)
        return NULL;
    for (size_t i = 0; i < json_length(mounts); i++) {
        const char *name = json_get_text(json_object_array_get_idx(mounts, i), "name");
        const char *path = json_get_text(json_object_array_get_idx(mounts, i), "path");

        if (!name || !path) {
            error_set(err, ERROR_BAD_REQUEST, "each of 'volumeMounts' needs a name and a path");
            return NULL;
        }
        if (volume_check_name(name, err) < 0)
            return NULL;
        SCOPED_FREE char *text = text_format("%s:%s", name, path);
        json_append_text(texts, text);
    }
    return TAKE(texts);
}

json_object *volumes_describe_mounts(json_object *spec)
{
    json_object *mounts = json_get(spec, "volumes", json_type_array);
    json_object *list = json_new_array();

    for (size_t i = 0; i < json_length(mounts); i++) {
        json_object *mount = json_object_array_get_idx(mounts, i);
        json_object *about = json_new_object();

        json_set_text(about, "name", json_get_text(mount, "name"));
        json_set_text(about, "path", json_get_text(mount, "path"));
        json_append(list, about);
    }
    return list;
}
