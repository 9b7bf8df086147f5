/* Every value that verify plants has one form, so the probe can look for it without being told it.
 */
#pragma once

#include <stdbool.h>
#include <string.h>

#include "vmm/base/macros.h"

#define TOKEN_PREFIX "mayfly-token-"
#define TOKEN_DIGITS 32
#define TOKEN_LENGTH (sizeof(TOKEN_PREFIX) - 1 + TOKEN_DIGITS)

/* Where a guest finds its stand-in for verify's own secret. */
#define CREDENTIAL_VARIABLE "MAYFLY_VERIFY_CREDENTIAL"
/* In a guest: the file on the scratch disk that the order "plant" writes and syncs. */
#define PLANTED_FILE "/tmp/mayfly-verify-block"

struct token {
    char text[TOKEN_LENGTH + 1];
};

/* Looks through bytes for tokens, as they are and in base64, which is how Basic credentials go. */
struct token_search {
    const char *data;
    size_t size;
    size_t form; /* this and the next start at 0 */
    size_t offset;
};

/* False once there are no more. */
bool token_next(struct token_search *search, struct token *token);
