/* Carries one HTTP request to a guest's server, and its response or WebSocket back. */
#pragma once

#include "vmm/server/ports/heads.h"

struct port_relay {
    struct exchange *x;
    const struct port_target *target;
    /* Called every few seconds. If it fails, so does the relay. */
    int (*check)(struct port_relay *relay, struct error *err);
    struct link guest;   /* connected, with the request's head queued. Its frames are not used. */
    bool has_credential; /* see heads_have_credential() */

    /* The rest starts as zeros. */
    struct http_message response;
    unsigned interim_count;
    bool guest_ended;
    bool guest_stopped_reading;
    int64_t check_at;
};

/* Fails with ERROR_BAD_HTTP if the guest's response is not valid. */
MUST_CHECK int port_relay_run(struct port_relay *relay, struct error *err);
void port_relay_close(struct port_relay *relay);
