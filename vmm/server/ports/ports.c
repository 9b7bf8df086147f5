#include "vmm/server/ports/ports.h"

#include <netinet/in.h>
#include <stdio.h>
#include <string.h>

#include "vmm/sandbox/spec.h"
#include "vmm/server/ports/relay.h"
#include "vmm/server/sandboxes.h"

/* What a connection's buffers in the server are charged as, since a slow client can fill them. */
#define CONNECTION_MEMORY (256 * KIB)

struct port_call {
    struct port_relay relay;
    struct port_target target;
    struct session session;
    json_object *note;
    bool is_public; /* it was let in with no token */
};

static void port_call_close(struct port_call *pc)
{
    port_relay_close(&pc->relay);
    session_close(&pc->session);
    json_release(&pc->note);
}

void ports_choose_domain(const struct listener *listener)
{
    static char domain[sizeof("mayfly.localhost:65535")];
    const struct sockaddr_in *address = (const void *)&listener->address;

    if (service.sandbox_domain || listener_path(listener) || !listener_is_local(listener))
        return;
    /* IPv6's port is in the same place. */
    snprintf(domain, sizeof(domain), "mayfly.localhost:%u", ntohs(address->sin_port));
    service.sandbox_domain = domain;
}

/* A stream can outlast the grant that let it begin. */
static int check_still_granted(struct port_relay *relay, struct error *err)
{
    const struct port_call *pc = CONTAINER_OF(relay, struct port_call, relay);
    SCOPED_TENANT struct tenant *now = tenants_find(pc->session.tenant->id);

    if (now && port_is_open(&pc->session, now->policy, pc->target.port) &&
        (!pc->is_public || now->policy->ports.is_public))
        return 0;
    return fail(err, ERROR_DENIED, "denied: the port %u is no longer granted", pc->target.port);
}

static int authenticate(struct http_call *call, struct port_call *pc, struct port_tokens *tokens,
                        struct error *err)
{
    struct session *session = &pc->session;

    if (sessions_open(session, pc->target.id, err) < 0 ||
        port_tokens_of(session, pc->target.port, tokens, err) < 0 ||
        !(pc->note = store_note(&session->entry, err)))
        return -1;
    /* A folder that is being removed may have lost its note, which may have closed the port. */
    pc->is_public = spec_part(pc->note, "index") &&
                    port_is_public(session, session->tenant->policy, pc->target.port,
                                   spec_part(pc->note, "config"));
    if (port_access_check(call->x, &pc->target, tokens, err) == 0)
        pc->is_public = false;
    else if (!pc->is_public)
        return -1;
    return front_identify(call, session->tenant, err);
}

/* The client's address, without its port. */
static json_object *describe_peer(const struct exchange *x)
{
    const char *peer = exchange_peer(x);
    const size_t bracket = *peer == '[';

    return json_object_new_string_len(peer + bracket,
                                      (int)strcspn(peer + bracket, bracket ? "]%" : ":"));
}

/* Only a granted port wakes a sandbox. One that runs is asked for any other too, since its
 * supervisor records the denial. */
static int connect_to_guest(const struct http_call *call, struct port_call *pc, struct error *err)
{
    const bool is_open = port_is_open(&pc->session, call->tenant->policy, pc->target.port);
    struct frame answer;

    if (is_open && sandboxes_wake(call, &pc->session, err) < 0)
        return -1;
    if (!is_open && pc->session.entry.state != SANDBOX_RUNNING)
        return fail(err, ERROR_DENIED, "denied: the policy does not grant the port %u",
                    pc->target.port);
    json_object *request = json_new_object();
    json_set_int(request, "port", pc->target.port);
    json_set(request, "peer", describe_peer(call->x));
    json_set_flag(request, "withdrawn", !is_open);
    if (client_dial(&CLIENT_OF(&pc->session.entry, exchange_gone(call->x)), &pc->relay.guest,
                    "port", request, err) < 0 ||
        control_receive(&pc->relay.guest, &answer, err) < 0)
        return -1;
    return 0;
}

static int serve(struct http_call *call, struct error *err)
{
    SCOPED(port_call_close)
    struct port_call pc = {{call->x, &pc.target, check_still_granted, .guest.fd = -1},
                           .session = SESSION_NONE};
    SCOPED(fifo_free) struct fifo head = {0};
    struct port_tokens tokens;

    if (port_target_read(call->x, &pc.target, err) < 0 || authenticate(call, &pc, &tokens, err) < 0)
        return -1;
    const char *mask = json_get_text(spec_part(pc.note, "config"), "host_mask");
    if (heads_write_request(call->x, &pc.target, &tokens, mask, &head, err) < 0)
        return -1;
    if (port_access_redirect(call->x, &pc.target, &tokens))
        return 0;
    pc.relay.has_credential = heads_have_credential(call->x, &tokens);
    if (exchange_hold(call->x, CONNECTION_MEMORY, err) < 0 || connect_to_guest(call, &pc, err) < 0)
        return -1;
    json_release(&pc.note);
    sessions_mark_stream(&pc.session);
    fifo_append(&pc.relay.guest.out, fifo_front(&head), fifo_size(&head));
    if (port_relay_run(&pc.relay, err) == 0)
        return 0;
    return err->code == ERROR_BAD_HTTP ? fail_within(err, "the sandbox's response is not valid")
                                       : -1;
}

/* The form, and the first two messages, are E2B's. */
static void refuse(struct exchange *x, unsigned status, const struct error *err)
{
    const char *message = err->message;
    json_object *answer = json_new_object();
    struct port_target target;

    if (err->code == ERROR_NOT_FOUND || err->code == ERROR_SESSION_ENDED)
        message = "The sandbox was not found";
    else if (err->code == ERROR_CLOSED)
        message = "The sandbox is running but port is not open";
    if (message != err->message || err->code == ERROR_BAD_HTTP || err->code == ERROR_CONFLICT)
        status = 502;
    else if (err->code == ERROR_TIMED_OUT)
        status = 504;
    json_set_int(answer, "code", status);
    json_set_text(answer, "message", message);
    if (port_target_read(x, &target, &(struct error){0}) > 0) {
        json_set_text(answer, "sandboxId", target.id);
        json_set_int(answer, "port", target.port);
    }
    exchange_reply_json(x, status, answer);
}

static bool claims(const struct exchange *x)
{
    struct port_target target;

    return port_target_read(x, &target, &(struct error){0}) != 0;
}

/* Its path is only a label for metrics. */
static const struct route routes[] = {{NULL, "port", serve, .open = true}, {0}};

const struct front front_ports = {.routes = routes, .refuse = refuse, .claims = claims};
