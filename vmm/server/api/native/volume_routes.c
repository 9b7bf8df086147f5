/* The routes under /v1/volumes. */
#include <string.h>

#include "vmm/server/api/native/body.h"
#include "vmm/server/api/native/routes.h"
#include "vmm/server/volumes.h"

/* An admin's key may name another key's id in the query. *owner is otherwise NULL. */
static int read_owner(const struct http_call *call, const char **owner, struct error *err)
{
    *owner = exchange_query(call->x, "key_id");
    if (*owner && !call->tenant->admin)
        return fail(err, ERROR_FORBIDDEN, "only an admin's key may name a key_id");
    return query_check(call->x, FIELDS("key_id"), err);
}

int route_create_volume(struct http_call *call, struct error *err)
{
    SCOPED_JSON json_object *body = body_read(call, FIELDS("name", "size"), err);
    SCOPED_VOLUME struct volume volume = VOLUME_NONE;
    const char *name = "";
    uint64_t size = 0;

    if (!body || body_text(body, "name", &name, err) < 0 ||
        body_size(body, "size", &size, err) < 0 ||
        volumes_create(call, name, size, &volume, err) < 0)
        return -1;
    exchange_reply_json(call->x, 201, volume_describe(&volume));
    return 0;
}

int route_list_volumes(struct http_call *call, struct error *err)
{
    json_object *list =
        query_check(call->x, FIELDS(NULL), err) < 0
            ? NULL
            : volume_list(tenant_volume_owner(call->tenant), call->tenant->admin, true, err);

    if (!list)
        return -1;
    json_object *answer = json_new_object();
    json_set(answer, "volumes", list);
    exchange_reply_json(call->x, 200, answer);
    return 0;
}

int route_get_volume(struct http_call *call, struct error *err)
{
    SCOPED_VOLUME struct volume volume = VOLUME_NONE;
    const char *owner;

    if (read_owner(call, &owner, err) < 0 ||
        volume_open(&volume, owner ?: tenant_volume_owner(call->tenant), call->parameters[0], err) <
            0)
        return -1;
    exchange_reply_json(call->x, 200, volume_describe(&volume));
    return 0;
}

int route_delete_volume(struct http_call *call, struct error *err)
{
    const char *owner;

    if (read_owner(call, &owner, err) < 0 ||
        volumes_remove(call, owner, call->parameters[0], err) < 0)
        return -1;
    exchange_reply(call->x, 204, NULL, NULL, 0);
    return 0;
}

int route_export_volume(struct http_call *call, struct error *err)
{
    SCOPED_VOLUME struct volume volume = VOLUME_NONE;

    if (query_check(call->x, FIELDS(NULL), err) < 0 ||
        volume_open(&volume, tenant_volume_owner(call->tenant), call->parameters[0], err) < 0)
        return -1;
    return volumes_transfer(call, &volume, VOLUME_EXPORT, err);
}

int route_import_volume(struct http_call *call, struct error *err)
{
    const char *overwrite = exchange_query(call->x, "overwrite") ?: "false";
    SCOPED_VOLUME struct volume volume = VOLUME_NONE;

    if (strcasecmp(overwrite, "true") != 0 && strcasecmp(overwrite, "false") != 0)
        return fail(err, ERROR_BAD_REQUEST, "overwrite must be true or false");
    if (query_check(call->x, FIELDS("overwrite"), err) < 0 ||
        volume_open(&volume, tenant_volume_owner(call->tenant), call->parameters[0], err) < 0 ||
        volumes_transfer(call, &volume,
                         strcasecmp(overwrite, "true") ? VOLUME_IMPORT : VOLUME_REPLACE, err) < 0)
        return -1;
    exchange_reply_json(call->x, 200, volume_describe(&volume));
    return 0;
}
