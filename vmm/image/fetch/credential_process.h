/*
 * The confined client can neither read Docker's config file nor run a credential helper. A second
 * process does that, but only if the registry asks for credentials, since a helper may prompt for a
 * passphrase. It takes only a sign from the client, and answers for one repository.
 */
#pragma once

#include "vmm/image/fetch/credentials.h"

/* The life of that process. Returns its exit status. */
int credential_process_serve(int socket, const char *registry, const char *repository);

/* In the client, as credentials_find(). Call it at most once. */
MUST_CHECK int credential_process_ask(int socket, struct credentials *credentials,
                                      struct error *err);
