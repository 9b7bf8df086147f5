/* One repository of a registry (OCI distribution specification), and its mirrors. */
#pragma once

#include "vmm/image/fetch/login.h"

/* What the client has learnt about one of the hosts. */
struct endpoint_state {
    struct web web;
    bool answered; /* it has responded, so `plain` no longer changes */
    bool plain;
    bool is_down; /* a mirror that gave no response, and is not tried again */
    struct login login;
    /* Another registry, to which this one redirects. */
    struct web_origin delegate_origin;
    struct login delegate;
};

/* Set the first four members; the rest starts as zeros. */
struct registry {
    const char *name;
    const char *repository;
    bool plain_http;
    bool is_restricted; /* as in struct fetch_options */

    struct hosts hosts;
    struct endpoint_state states[HOSTS_MAX];
    /* A file that was asked for by digest did not arrive whole, with that digest. */
    bool unverified;
};

/* Reads the settings, so call it before the process is confined. */
MUST_CHECK int registry_open(struct registry *registry, struct error *err);
void registry_close(struct registry *registry);

/* Writes "manifests/VERSION" or "blobs/DIGEST" to `sink`, or as much as its reader takes. For
 * "exists/DIGEST" it writes one byte if the repository has that blob, and otherwise nothing. */
MUST_CHECK int registry_fetch(struct registry *registry, const char *file, int sink,
                              struct error *err);
