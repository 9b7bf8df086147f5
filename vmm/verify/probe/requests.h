/*
 * The requests that the probe handles. Each takes a JSON argument, and returns what it saw. Only
 * the host decides what passes, because it knows what was planted where.
 */
#pragma once

#include "vmm/base/buffer.h"
#include "vmm/base/json.h"

typedef json_object *probe_request_function(json_object *argument);

/* inventory.c */
probe_request_function probe_request_inventory; /* who it is, and what the guest has */
probe_request_function probe_request_machine;   /* {memory, cpus, random, boot_id, credential} */

/* files.c */
probe_request_function probe_request_read; /* [path] -> [{sha256} or {error}] */
probe_request_function probe_request_copy; /* [from, to] -> {error} or {} */
probe_request_function
    probe_request_link; /* {path: target}, making each link's folder -> {error} or {} */
probe_request_function
    probe_request_rewrite; /* writes a device's first bytes back unchanged -> {error} or {} */
probe_request_function probe_request_note;  /* leaves a token for its own search -> {error} or {} */
probe_request_function probe_request_plant; /* token -> {disk_offset, port} */
probe_request_function probe_request_store; /* [path, text], synced -> {error} or {} */

/* search.c: {since, folders, disk_offset} -> {tokens: {TOKEN: path}, files, processes, disk} */
probe_request_function probe_request_search;

/* network.c. It dials only addresses of the guest's own loopback. */
probe_request_function probe_request_dial; /* {tcp, udp} -> {tcp, udp}, each {error} or {} */
probe_request_function
    probe_request_fetch; /* [{head, body}] -> [{status, text, body in base64} or {error}] */
/* Asks the guest's name server, and dials the answer: [name] -> [{address} or {error}] */
probe_request_function probe_request_resolve;
probe_request_function probe_request_hold; /* opens a tunnel to "HOST:PORT" -> {error} or {} */
probe_request_function probe_request_held; /* waits seconds for its end -> "open" or "closed" */
/* Returns a listening socket, or -1. A *port of 0 becomes a free one. */
int probe_listen(int *port);

/* server.c */
probe_request_function probe_request_serve; /* [port] -> {error} or {} */
probe_request_function probe_request_heard; /* -> the heads of the requests since the last time */

/* strain.c. Each takes a number of bytes or seconds. */
probe_request_function probe_request_hog;     /* -> {reached, signal} */
probe_request_function probe_request_fill;    /* -> {written, error} */
probe_request_function probe_request_flood;   /* of stderr */
probe_request_function probe_request_outlast; /* spins with signals blocked, then answers */

/* {} if `done`, and otherwise {"error"} for errno. */
json_object *probe_outcome(bool done);
