/* One repository of a registry (OCI distribution specification, and Docker's token protocol). */
#pragma once

#include "vmm/image/fetch/credentials.h"
#include "vmm/image/fetch/web.h"

/* Set `name`, `repository` and web.plain_http; the rest starts as zeros. */
struct registry {
    const char *name;
    const char *repository;
    struct web web;

    bool answered; /* it has responded, so `plain` no longer changes */
    bool plain;
    bool
        unverified; /* a file that was asked for by digest did not arrive whole, with that digest */
    bool looked_up;
    struct credentials credentials;
    struct error lookup_fault; /* set if looking up the credentials failed */
    struct buffer authorization;
};

MUST_CHECK int registry_open(struct registry *registry, struct error *err);
void registry_close(struct registry *registry);

/* Writes "manifests/VERSION" or "blobs/DIGEST" to `sink`, or as much as its reader takes. */
MUST_CHECK int registry_fetch(struct registry *registry, const char *file, int sink,
                              struct error *err);

/* Sets registry->authorization to meet a challenge. Returns 1, or 0 if it has nothing to offer. */
MUST_CHECK int registry_log_in(struct registry *registry, const struct challenge *challenge,
                               struct error *err);
/* Sets `err` from a response that is not a success. Always -1. */
int registry_refusal(const struct registry *registry, const struct web_response *response,
                     struct error *err);
