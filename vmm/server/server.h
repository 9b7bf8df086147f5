/* HTTP/1.1, by libmicrohttpd. It turns each request into an exchange, for front_dispatch(). */
#pragma once

#include "vmm/base/error.h"

struct server_settings {
    int listener; /* taken */
    int64_t timeout;
    unsigned connections;    /* as for connections_configure() */
    const char *certificate; /* PEM text, borrowed for good; both NULL for no TLS */
    const char *private_key;
};

/* Serves on threads of its own until the process ends. */
MUST_CHECK int server_start(const struct server_settings *settings, struct error *err);
