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
struct stand_in;

/* Appends the authority's certificate. */
MUST_CHECK struct stand_in *stand_in_start(struct buffer *certificate, struct error *err);

/* On 127.0.0.1. The second answers datagrams, as a name server would. */
uint16_t stand_in_port(const struct stand_in *stand_in);
uint16_t stand_in_udp_port(const struct stand_in *stand_in);
/* Sends it a query from the host, which joins the record. */
bool stand_in_answers_queries(const struct stand_in *stand_in);

/* A copy of the record from the entry `first` on: [{"host", "tls", "text"}]. An entry is made
 * before its request is answered. What was not a request to a proxy has the host "". An entry
 * for a gzip body also has that, in base64, as "sent". */
json_object *stand_in_heard(struct stand_in *stand_in, size_t first);
size_t stand_in_count(struct stand_in *stand_in);
