#include "guest-agent/egress/egress.h"

#include "guest-agent/egress/relay.h"
#include "guest-agent/egress/trust.h"

int egress_serve(struct link *link, json_object *request, struct error *err)
{
    static struct relay relay;
    const char *bundle = json_get_text(request, "bundle");

    if (!bundle)
        return trust_withdraw(-1, err) < 0 ? -1 : link_send(link, FRAME_DONE, NULL, 0, err);
    if (trust_install(bundle, json_get_flag(request, "intercepts"), err) < 0 ||
        relay_open(&relay, link, err) < 0 || relay_configure(&relay, request, err) < 0)
        return -1;
    link_put(link, FRAME_DONE, 0, NULL, 0);
    relay_run(&relay);
}
