/* The server's socket. */
#pragma once

#include <stdbool.h>
#include <sys/socket.h>

#include "vmm/base/error.h"

struct listener {
    struct sockaddr_storage address;
    socklen_t size;
};

/* Reads HOST:PORT, [IPV6]:PORT, :PORT or PORT (both on loopback), or unix:PATH. */
MUST_CHECK int listener_parse(struct listener *listener, const char *text, struct error *err);
/* Whether only this machine can connect. */
bool listener_is_local(const struct listener *listener);
/* Returns the socket, and puts the port that the kernel chose, if any, in the address. */
MUST_CHECK int listener_open(struct listener *listener, struct error *err);
/* Removes a Unix socket's name. */
void listener_remove(const struct listener *listener);

/* These write an address as listener_parse() reads it. */
void listener_describe(const struct listener *listener, char *text, size_t size);
void listener_describe_peer(int socket, char *text, size_t size);

/* NULL unless it is a Unix socket. */
const char *listener_path(const struct listener *listener);
