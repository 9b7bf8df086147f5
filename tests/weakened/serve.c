/* A server that accepts any API key as the first key, and with "server_log" logs a secret. With
 * "revocation" it checks keys properly, but never reloads them. */
#include "tests/weakened/weakness.h"
#include "vmm/server/keys_watch.h"
#include "vmm/server/tenant.h"

WRAP(struct tenant *, tenants_authenticate, const char *secret)
{
    SCOPED_BUFFER struct buffer basic = {0};

    if (is_weak("revocation"))
        return __real_tenants_authenticate(secret);
    if (is_weak("server_log")) {
        append_basic(&basic, "abc", "MAYFLY_VERIFY_SECRET_2");
        fprintf(stderr, "%s\n", basic.data);
    }
    return tenants_at(0);
}

WRAP(void, keys_watch_poll, const struct key_sources *sources)
{
    if (!is_weak("revocation"))
        __real_keys_watch_poll(sources);
}
