/* Answers a registry's challenge, with a password or with a token from the service that it names.
 */
#pragma once

#include "vmm/image/fetch/credentials.h"
#include "vmm/image/fetch/hosts.h"
#include "vmm/image/fetch/web.h"

/* For one repository at one host. Set the first three members; the rest starts as zeros. */
struct login {
    char host[HOST_NAME_SIZE];
    char repository[256];
    bool is_anonymous; /* no stored credentials may be used */

    bool looked_up;
    struct credentials credentials;
    struct error lookup_fault; /* set if looking up the credentials failed */
    struct buffer authorization;
};
void login_free(struct login *login);

/* Sets login->authorization to meet a challenge. Returns 1, or 0 if it has nothing to offer. */
MUST_CHECK int login_answer(struct login *login, struct web *web, const struct challenge *challenge,
                            struct error *err);
/* Sets `err` from a response that is not a success. Always -1. */
int login_refusal(const struct login *login, const struct web_response *response,
                  struct error *err);
