/* Signs a request again with the real AWS key (Signature Version 4). The guest signs with a
 * placeholder. Its signature is dropped, and only says which region, service and headers to sign.
 */
#pragma once

#include "vmm/base/aws_key.h"
#include "vmm/base/sha256.h"
#include "vmm/egress/proxy/http.h"

#define AWS_NAME_MAX 63
#define AWS_SIGNATURE_LENGTH (2 * (size_t)SHA256_SIZE)

enum aws_payload {
    AWS_PAYLOAD_DECLARED, /* X-Amz-Content-SHA256 has its hash, or says that it is unsigned */
    AWS_PAYLOAD_HASHED,   /* the signature needs its hash */
    AWS_PAYLOAD_CHUNKS,   /* aws-chunked, with a signature for each chunk */
    AWS_PAYLOAD_TRAILER,  /* what follows the last of those chunks */
};

struct aws_signer {
    struct aws_key key;
    char region[AWS_NAME_MAX + 1];
    char service[AWS_NAME_MAX + 1];
    char *guest_headers; /* those that the guest signed, as ";a;b;" */
    enum aws_payload payload;
    size_t charged; /* its share of the bodies that the broker holds */

    /* Set by aws_signer_sign() */
    char time[sizeof("20260131T093000Z")];
    char scope[2 * AWS_NAME_MAX + 32];
    unsigned char signing_key[SHA256_SIZE];
    char signature[AWS_SIGNATURE_LENGTH + 1]; /* the latest */
};

/* Takes the key. Leaves *signer NULL if the guest did not sign the request. */
MUST_CHECK int aws_signer_begin(struct aws_key *key, const struct http_message *request,
                                struct aws_signer **signer, struct error *err);
void aws_signer_free(struct aws_signer **signer);

static inline bool aws_signer_needs_body(const struct aws_signer *signer)
{
    return signer->payload == AWS_PAYLOAD_HASHED;
}

/* Sets the request's date, token and Authorization, and returns the signature. `body` is read only
 * if it is needed, and must then be whole. */
const char *aws_signer_sign(struct aws_signer *signer, struct http_message *request,
                            const struct fifo *body);
/* Sets signer->signature for "ALGORITHM\nTIME\nSCOPE\nREST". */
void aws_signer_sign_text(struct aws_signer *signer, const char *algorithm, const char *rest);

/* aws_body.c */

/* Says how many of the first bytes of the request's body may go, and signs the chunks among them in
 * place. The caller drops those bytes before it calls again. Fails if too much must be held. */
MUST_CHECK int aws_signer_pass_body(struct aws_signer *signer, struct http_message *request,
                                    size_t *sendable, struct error *err);
void aws_signer_uncharge(struct aws_signer *signer);
