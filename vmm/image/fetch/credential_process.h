/*
 * The confined client can neither read files of credentials nor run a credential helper. A second
 * process does that, but only if a registry asks for credentials, since a helper may prompt for a
 * passphrase. It does not trust the client. It answers for one repository at the hosts of hosts.h
 * and, unless the pull is restricted, for one other, to which the registry may have redirected.
 */
#pragma once

#include "vmm/image/fetch/credentials.h"

/* The life of that process. `given` is a file with {user, password} to use for the registry in
 * place of all stored credentials, or -1. Returns its exit status. */
int credential_process_serve(int socket, const char *registry, const char *repository,
                             bool is_restricted, int given);

/* In the client, as credentials_find(). */
MUST_CHECK int credential_process_ask(int socket, const char *host, const char *repository,
                                      struct credentials *credentials, struct error *err);
