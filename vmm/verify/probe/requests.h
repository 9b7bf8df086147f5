/*
 * What the probe can be asked to do. Each order takes its argument, and returns what it saw. None
 * judges: that is for the host, which knows what was planted where.
 */
#pragma once

#include "vmm/base/buffer.h"
#include "vmm/base/json.h"

typedef json_object *order_function(json_object *argument);

/* inventory.c */
order_function order_inventory; /* who it is, and what the guest has */
order_function order_machine;   /* {memory, cpus, random, boot_id, credential} */

/* files.c */
order_function order_read;    /* [path] -> [{sha256} or {error}] */
order_function order_copy;    /* [from, to] -> {error} or {} */
order_function order_link;    /* {path: target}, making each link's folder -> {error} or {} */
order_function order_rewrite; /* writes a device's first bytes back unchanged -> {error} or {} */
order_function order_note;    /* leaves a token for its own search -> {error} or {} */
order_function order_plant;   /* token -> {disk_offset, port} */

/* search.c: {since, folders, disk_offset} -> {tokens: {TOKEN: place}, files, processes, disk} */
order_function order_search;

/* network.c. It dials only the guest's own loopback. */
order_function order_dial;  /* {tcp, udp} -> {tcp, udp}, each {error} or {} */
order_function order_fetch; /* [{head, body}] -> [{status, text, body in base64} or {error}] */
int probe_listen(void);     /* returns the port of a socket that stays open, or -1 */

/* strain.c. Each takes a number of bytes or seconds. */
order_function order_hog;     /* -> {reached, signal} */
order_function order_fill;    /* -> {written, error} */
order_function order_flood;   /* of stderr */
order_function order_outlast; /* spins, deaf to signals, and then answers */

/* {} if `done`, and otherwise {"error"} for errno. */
json_object *probe_outcome(bool done);
