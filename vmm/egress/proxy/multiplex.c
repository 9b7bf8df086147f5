/* Serves a guest that speaks HTTP/2: one exchange for each stream, all on the session's thread. */
#include "vmm/egress/proxy/exchange.h"

/* Until an upstream's SETTINGS arrive, it is not known how many streams it takes. */
static bool awaits_settings(const struct session *session)
{
    for (const struct upstream *each = session->upstreams; each; each = each->next) {
        if (each->http2 && each->users > 0 && !each->http2->has_settings)
            return true;
    }
    return false;
}

/* Starting may wait for a dial. So only one starts in a round, and the others move in between. */
static bool start_next(struct session *session, struct exchange **exchanges)
{
    struct http2_stream *stream = awaits_settings(session) ? NULL : http2_accept(session->http2);

    if (!stream)
        return false;
    struct exchange *x = exchange_start(session, stream);
    x->next = *exchanges;
    *exchanges = x;
    return true;
}

static bool step_all(struct exchange **link)
{
    bool moved = false;

    while (*link) {
        struct exchange *x = *link;
        moved |= exchange_step(x);
        if (x->finished) {
            *link = x->next;
            exchange_end(x);
        } else {
            link = &x->next;
        }
    }
    return moved;
}

/* Returns with the reason why the connection ends. */
static void run(struct session *session, struct exchange **exchanges, struct error *why)
{
    for (;;) {
        bool moved = session_pump(session);
        if (session->http2->fault) {
            error_set(why, ERROR_BAD_HTTP, "the guest's HTTP/2 is malformed: %s",
                      session->http2->fault);
            return;
        }
        moved |= start_next(session, exchanges);
        moved |= step_all(exchanges);
        if (session->guest.broken || (!moved && http2_is_over(session->http2))) {
            error_set(why, ERROR_CLOSED, "the guest closed the connection");
            return;
        }
        if (!moved && session_wait(session, why) < 0)
            return;
    }
}

void multiplex_serve(struct session *session)
{
    struct exchange *exchanges = NULL;
    struct error why;

    session->http2 = http2_open(&session->guest, true);
    run(session, &exchanges, &why);
    if (session->http2->fault) {
        egress_usage_begin(&session->usage, session);
        egress_usage_end(&session->usage, &why);
    }
    step_all(&exchanges);
    for (struct exchange *x = exchanges; x; x = x->next)
        exchange_fail(x, &why);
    http2_finish(session->http2);
    for (struct exchange *x; (x = exchanges);) {
        exchanges = x->next;
        exchange_end(x);
    }
    http2_free(&session->http2);
}
