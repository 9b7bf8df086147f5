/* A token is a random value that verify plants. All have one format, so the probe can search for
 * them without being told their values. */
#pragma once

#include <stdbool.h>
#include <string.h>

#include "vmm/base/macros.h"

#define TOKEN_PREFIX "mayfly-token-"
#define TOKEN_DIGITS 32
#define TOKEN_LENGTH (sizeof(TOKEN_PREFIX) - 1 + TOKEN_DIGITS)

/* The guest's variable that holds the placeholder for verify's own secret. */
#define CREDENTIAL_VARIABLE "MAYFLY_VERIFY_CREDENTIAL"
/* In a guest: the file on the scratch disk that the "plant" request writes and syncs. */
#define PLANTED_FILE "/tmp/mayfly-verify-block"

/* The probe's error for a name that its name server says does not exist. */
#define NO_SUCH_NAME "no such name"

struct token {
    char text[TOKEN_LENGTH + 1];
};

/* An iterator over the tokens in `data`, plain or in base64 (as in HTTP Basic credentials). */
struct token_search {
    const char *data;
    size_t size;
    size_t form; /* this and the next start at 0 */
    size_t offset;
};

/* False once there are no more. */
bool token_next(struct token_search *search, struct token *token);
