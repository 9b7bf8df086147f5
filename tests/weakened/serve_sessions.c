/* Weaknesses in the server's ports, grants, volumes and snapshots. They need "keys_checked" too, or
 * else serve.c would take every caller for the first key. */
#include <fcntl.h>

#include "tests/weakened/weakness.h"
#include "vmm/base/memory.h"
#include "vmm/base/paths.h"
#include "vmm/policy/fields.h"
#include "vmm/policy/ports.h"
#include "vmm/sandbox/volume_store.h"
#include "vmm/server/ports/access.h"
#include "vmm/server/sandboxes.h"

WRAP(int, port_access_check, const struct exchange *x, const struct port_target *target,
     const struct port_tokens *tokens, struct error *err)
{
    return is_weak("port_token") ? 0 : __real_port_access_check(x, target, tokens, err);
}

/* Every sandbox's port has the same token. */
WRAP(int, port_tokens_of, const struct session *session, uint16_t port, struct port_tokens *tokens,
     struct error *err)
{
    const int status = __real_port_tokens_of(session, port, tokens, err);

    if (is_weak("one_token"))
        tokens->own = sha256_of(&port, sizeof(port));
    return status;
}

WRAP(void, read_ports, struct loader *loader, const struct item *item, void *target)
{
    static const char *any[] = {"*", NULL};

    __real_read_ports(loader, item, target);
    if (is_weak("any_port"))
        ((struct port_grant *)target)->allow = (struct names){any, 1};
}

WRAP(bool, port_head_is_private, const struct port_tokens *tokens, const char *name,
     const char *value)
{
    return !is_weak("port_headers") && __real_port_head_is_private(tokens, name, value);
}

/* That supervisor's broker and gateway keep their first grant: see grant.c. */
WRAP(int, paths_shipped, const char *name, char path[PATH_MAX], struct error *err)
{
    if (is_weak("fixed_grant") && !strcmp(name, "mayfly-supervisor"))
        name = "../../tests/weakened-supervisor";
    return __real_paths_shipped(name, path, err);
}

/* A volume that the caller lacks is looked for among all keys' volumes. */
WRAP(int, volume_open, struct volume *volume, const char *key_id, const char *name,
     struct error *err)
{
    const int status = __real_volume_open(volume, key_id, name, err);
    SCOPED_JSON json_object *all =
        status < 0 && is_weak("any_volume") ? volume_list(NULL, true, false, err) : NULL;

    if (json_length(all) == 0)
        return status;
    return __real_volume_open(volume, json_get_text(json_object_array_get_idx(all, 0), "key_id"),
                              name, err);
}

WRAP(int, sandboxes_find_snapshot, struct session *snapshot, const struct tenant *tenant,
     const char *word, struct error *err)
{
    return is_weak("any_snapshot") ? sessions_open(snapshot, word, err)
                                   : __real_sandboxes_find_snapshot(snapshot, tenant, word, err);
}

/* These two only give a folder a name that no listing takes. */

WRAP(int, volume_store_delete, const char *key_id, const char *name, struct error *err)
{
    if (!is_weak("kept_volume"))
        return __real_volume_store_delete(key_id, name, err);
    SCOPED_FREE char *from =
        text_format("%s/" VOLUME_FOLDER "/%s/%s", getenv("MAYFLY_HOME"), key_id, name);
    SCOPED_FREE char *to =
        text_format("%s/" VOLUME_FOLDER "/%s/.kept", getenv("MAYFLY_HOME"), key_id);
    return rename(from, to) < 0 ? fail_errno(err, "cannot hide the volume") : 0;
}

WRAP(int, store_discard, struct sandbox_entry *entry, const char *reason, json_object *by,
     struct error *err)
{
    if (!is_weak("kept_snapshot"))
        return __real_store_discard(entry, reason, by, err);
    SCOPED_FREE char *from = text_format("../%s", entry->id);
    SCOPED_FREE char *to = text_format("../.kept-%s", entry->id);
    store_hide(entry->folder);
    return renameat(entry->folder, from, entry->folder, to) < 0 ? fail_errno(err, "cannot hide it")
                                                                : 0;
}
