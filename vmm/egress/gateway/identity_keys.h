/*
 * The keys of workload identity, in identity/ in the state folder:
 *
 *   key.pem      signs tokens; it is made when it is first needed
 *   next.pem     is published ahead of a rotation, and signs nothing yet
 *   public.json  the public halves of key.pem and of the keys that it has recently replaced
 *
 * Every call locks the folder and reads it afresh, so running sandboxes see a rotation at once.
 */
#pragma once

#include <openssl/evp.h>

#include "vmm/base/json.h"

#define IDENTITY_KEY_BYTES_MAX 1024

/* All zeros is no key. */
struct identity_key {
    EVP_PKEY *private;
    json_object *public; /* a JSON Web Key (RFC 7517) */
};
void identity_key_free(struct identity_key *key);
#define SCOPED_IDENTITY_KEY SCOPED(identity_key_free)

/* Reads the key that signs. */
MUST_CHECK int identity_key_load(struct identity_key *key, struct error *err);

/* These apply in this order. */
struct key_changes {
    bool rotate;   /* next.pem, or else a new key, replaces key.pem */
    bool prepare;  /* next.pem is made, if there is none */
    bool drop_old; /* replaced keys are no longer published */
};

/* Makes the changes, and returns the JSON Web Key Set, with the signing key first. */
MUST_CHECK json_object *identity_key_set(struct key_changes changes, struct error *err);
