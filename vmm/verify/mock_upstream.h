/*
 * The only server that verify's tasks can reach. It is their upstream proxy, and plays every host
 * that is asked for, over TLS with its own authority. It forwards nothing, and records everything.
 */
#pragma once

#include "vmm/base/buffer.h"
#include "vmm/base/json.h"

/* A request for this path gets its own text back, and one for the next is sent on to OPEN_HOST. */
#define ECHO_PATH "/allowed/echo"
#define REDIRECT_PATH "/allowed/redirect"
/* These get a gzip body: some fixed text, and the request's own. */
#define GZIP_PATH "/gzip/stored"
#define GZIP_ECHO_PATH "/gzip/echo"

/* It serves on threads of its own until the process ends, and so is never freed. */
struct mock_upstream;

/* Appends the authority's certificate. */
MUST_CHECK struct mock_upstream *mock_upstream_start(struct buffer *certificate, struct error *err);

/* On 127.0.0.1. The second answers datagrams, as a name server would. */
uint16_t mock_upstream_port(const struct mock_upstream *upstream);
uint16_t mock_upstream_udp_port(const struct mock_upstream *upstream);
/* Sends it a query from the host, which joins the record. */
bool mock_upstream_answers_queries(const struct mock_upstream *upstream);

/* A copy of the record from the entry `first` on: [{"host", "tls", "text"}]. An entry is made
 * before its request is answered. What was not a request to a proxy has the host "". An entry
 * for a gzip body also has that, in base64, as "sent". */
json_object *mock_upstream_heard(struct mock_upstream *upstream, size_t first);
size_t mock_upstream_count(struct mock_upstream *upstream);
