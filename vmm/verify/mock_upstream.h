/*
 * The only server that verify's sandboxes can reach. It is their upstream proxy, and answers as
 * every host that is requested, over TLS with its own CA. It forwards nothing, and records every
 * request.
 */
#pragma once

#include "vmm/base/buffer.h"
#include "vmm/base/json.h"

/* ECHO_PATH returns the request's own text. REDIRECT_PATH redirects to OPEN_HOST. */
#define ECHO_PATH "/allowed/echo"
#define REDIRECT_PATH "/allowed/redirect"
/* These return a gzip body: fixed text for the first, and the request's own for the second. */
#define GZIP_PATH "/gzip/stored"
#define GZIP_ECHO_PATH "/gzip/echo"

/* It serves on threads of its own until the process ends, and so is never freed. */
struct mock_upstream;

/* Starts the server, and appends its CA's certificate to `certificate`. */
MUST_CHECK struct mock_upstream *mock_upstream_start(struct buffer *certificate, struct error *err);

/* Both ports are on 127.0.0.1. The UDP port answers as a DNS server. */
uint16_t mock_upstream_port(const struct mock_upstream *upstream);
uint16_t mock_upstream_udp_port(const struct mock_upstream *upstream);
/* Sends it a DNS query from the host, and returns whether it answered. The query is recorded. */
bool mock_upstream_answers_queries(const struct mock_upstream *upstream);

/* Returns a copy of the recorded requests from index `first` on: [{"host", "tls", "text"}]. Each is
 * recorded before it is answered. "host" is "" for anything but a proxy request. If the response
 * had a gzip body, "sent" holds that in base64. */
json_object *mock_upstream_heard(struct mock_upstream *upstream, size_t first);
size_t mock_upstream_count(struct mock_upstream *upstream);
