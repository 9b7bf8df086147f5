/* A registry's credentials, from Docker's and Podman's files and the helpers that they name. */
#pragma once

#include "vmm/base/json.h"

/* Owned strings, or NULL. */
struct credentials {
    char *user;
    char *password;
    char *identity_token; /* an OAuth refresh token */
    char *registry_token; /* a bearer token, used as it is */
};
void credentials_free(struct credentials *credentials);

/* Sets one of those members to `text` without the space around it. NULL changes nothing. */
void credentials_set(char **member, const char *text);

bool credentials_are_set(const struct credentials *credentials);

/* From the first file that has any for the repository, takes the most specific entry. Finding none
 * is no error. A broken file is an error, even if a later one has set `credentials`. */
MUST_CHECK int credentials_find(struct credentials *credentials, const char *registry,
                                const char *repository, struct error *err);

/* The two steps of credentials_find(). The first sets *helper, borrowed from `config`, if a
 * credential helper should be asked. */
MUST_CHECK int credentials_from_config(struct credentials *credentials, json_object *config,
                                       const char *registry, const char *repository,
                                       const char **helper, struct error *err);
/* Returns 1, or 0 if the helper has none. */
MUST_CHECK int credentials_from_helper(struct credentials *credentials, const char *helper,
                                       const char *registry, struct error *err);
