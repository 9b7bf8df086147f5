/* A server that accepts any API key as the first key, and with "server_log" logs a secret. With
 * "revocation" it checks keys properly, but never reloads them. With "inherited" its
 * supervisors get its environment and the last API key, and with "open_folder" anyone can reach
 * their sockets. */
#include <sys/stat.h>

#include "tests/weakened/weakness.h"
#include "vmm/base/child.h"
#include "vmm/sandbox/store.h"
#include "vmm/server/confine.h"
#include "vmm/server/keys_watch.h"
#include "vmm/server/tenant.h"

WRAP(struct tenant *, tenants_authenticate, const char *secret)
{
    SCOPED_BUFFER struct buffer basic = {0};

    if (is_weak("inherited") && secret)
        setenv("LAST_KEY", secret, 1);
    if (is_weak("revocation") || is_weak("keys_checked"))
        return __real_tenants_authenticate(secret);
    if (is_weak("server_log")) {
        append_basic(&basic, "abc", "MAYFLY_VERIFY_SECRET_2");
        fprintf(stderr, "%s\n", basic.data);
    }
    return tenants_at(0);
}

/* With no spawner, its supervisors can inherit what it has read. */
WRAP(int, server_confine, const struct key_sources *keys, const struct listener *listener,
     struct error *err)
{
    return is_weak("inherited") ? 0 : __real_server_confine(keys, listener, err);
}

WRAP(int, child_spawn, const struct child_spec *spec, struct child *child, struct error *err)
{
    struct child_spec changed = *spec;

    if (is_weak("inherited"))
        changed.env = NULL;
    return __real_child_spawn(&changed, child, err);
}

WRAP(int, store_create, struct sandbox_entry *entry, json_object *spec, json_object *note,
     struct error *err)
{
    const int status = __real_store_create(entry, spec, note, err);

    if (status == 0 && is_weak("open_folder"))
        fchmod(entry->folder, 0755);
    return status;
}

WRAP(void, keys_watch_poll, const struct key_sources *sources)
{
    if (!is_weak("revocation"))
        __real_keys_watch_poll(sources);
}
