/* The calls of exchange.h that are for a handler which relays its request to another server. */
#include <poll.h>

#include "vmm/base/clock.h"
#include "vmm/base/fd.h"
#include "vmm/egress/proxy/http.h"
#include "vmm/server/exchange_state.h"
#include "vmm/server/pacing.h"

const char *exchange_target(const struct exchange *x)
{
    return x->target ? x->target : "";
}

const struct buffer *exchange_fields(const struct exchange *x)
{
    return &x->fields;
}

uint64_t exchange_body_size(const struct exchange *x)
{
    return x->declared_size;
}

void exchange_pass_body(struct exchange *x)
{
    x->passes_body = true;
    x->limit = INT64_MAX;
}

void exchange_pass_header(struct exchange *x, const char *name, const char *value)
{
    if (!x->status)
        http_add(&x->passed_fields, name, value);
}

void exchange_omit_api_headers(struct exchange *x)
{
    x->omits_api_headers = true;
}

int exchange_upgrade(struct exchange *x, const char *protocol, struct fifo *early,
                     struct error *err)
{
    exchange_set_header(x, "Upgrade", protocol);
    exchange_reply(x, EXCHANGE_UPGRADED, NULL, NULL, 0);
    while (fd_wait(x->gone, POLLIN, NO_DEADLINE) < 0)
        continue;
    if (!x->upgrade.handle)
        return fail(err, ERROR_CLIENT_GONE, "the client has gone");
    *early = x->upgrade.early;
    x->upgrade.early = (struct fifo){0};
    return x->upgrade.socket;
}

struct pollfd exchange_upgrade_end(const struct exchange *x)
{
    return (struct pollfd){x->upgrade.transport, POLLRDHUP, 0};
}

void exchange_pace(struct exchange *x)
{
    if (x->is_paced)
        pacing_continue(x->account, -1, 0);
}
