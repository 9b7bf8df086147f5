/* The sandbox's certificate authority. Its key is made here, and never leaves this process. */
#pragma once

#include <openssl/ssl.h>
#include <stdbool.h>

#include "vmm/base/buffer.h"

/* Makes the authority, and appends its certificate as PEM. */
MUST_CHECK int authority_create(struct buffer *certificate, struct error *err);
/* Gives `tls` a certificate for `host`, which is in canonical form. */
MUST_CHECK bool authority_certify(SSL *tls, const char *host);
/* The same, with a certificate that is valid for localhost too. */
MUST_CHECK bool authority_certify_local(SSL *tls, const char *host);
