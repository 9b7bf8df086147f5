/* The host's sockets for a sandbox's -p. They close when its supervisor exits. */
#pragma once

#include "vmm/sandbox/publish.h"

struct port_listeners {
    int epoll; /* readable when a client waits; -1 if nothing is published */
    struct port_listener {
        int fd;
        uint16_t guest_port;
    } * each;
    size_t count;
};

/* Listens on all of a spec's "publish", before the supervisor is confined. */
MUST_CHECK int port_listeners_open(struct port_listeners *listeners, json_object *spec,
                                   struct error *err);
/* Returns a client's socket, or -1 with errno, which is EAGAIN if none waits. */
MUST_CHECK int port_listeners_accept(const struct port_listeners *listeners, uint16_t *guest_port,
                                     struct address_text *peer);
void port_listeners_close(struct port_listeners *listeners);
