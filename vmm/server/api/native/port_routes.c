/* GET /v1/sandboxes/{id}/ports/{port}: where a guest's port is served, and the token for it. */
#include <string.h>

#include "vmm/base/memory.h"
#include "vmm/policy/ports.h"
#include "vmm/sandbox/spec.h"
#include "vmm/server/api/native/routes.h"
#include "vmm/server/api/native/sandbox_routes.h"
#include "vmm/server/ports/access.h"

static json_object *describe(const struct session *session, uint16_t port, const char *token,
                             bool is_public)
{
    const char *domain = service.sandbox_domain;
    SCOPED_FREE char *host =
        domain ? text_format("%u-%s.%s", port, session->entry.id, domain) : NULL;
    SCOPED_FREE char *url =
        host ? text_format("%s://%s/", service.has_tls ? "https" : "http", host) : NULL;
    SCOPED_FREE char *link = url ? text_format("%s?" PORT_TOKEN_NAME "=%s", url, token) : NULL;
    json_object *about = json_new_object();

    json_set_text(about, "id", session->entry.id);
    json_set_int(about, "port", port);
    json_set_flag(about, "public", is_public);
    json_set_text(about, "token", token);
    json_set_text(about, "host", host);
    json_set_text(about, "url", url);
    json_set_text(about, "link", link);
    return about;
}

int route_get_port(struct http_call *call, struct error *err)
{
    const uint16_t port = port_parse(call->parameters[1], strlen(call->parameters[1]));
    const struct policy *policy = call->tenant->policy;
    SCOPED_SESSION struct session session = SESSION_NONE;
    struct port_tokens tokens;

    if (!port || port == PORT_OF_ENVD || port == PORT_OF_INTERPRETER)
        return fail(err, ERROR_BAD_REQUEST,
                    "a port is a number from 1 to 65535, other than E2B's own %d and %d",
                    PORT_OF_ENVD, PORT_OF_INTERPRETER);
    if (sandbox_routes_find(call, &session, err) < 0 ||
        port_tokens_of(&session, port, &tokens, err) < 0)
        return -1;
    if (!port_is_open(&session, policy, port))
        return fail(err, ERROR_DENIED,
                    "denied: no entry in the policy's sessions.ports.allow grants the port %u",
                    port);
    SCOPED_JSON json_object *note = store_note(&session.entry, err);
    if (!note)
        return -1;
    exchange_reply_json(
        call->x, 200,
        describe(&session, port, tokens.own.hex,
                 port_is_public(&session, policy, port, spec_part(note, "config"))));
    return 0;
}
