/* An AWS secret's value: the JSON that the AWS CLI's credential_process prints. */
#pragma once

#include <stdbool.h>

#include "vmm/base/buffer.h"

struct aws_key {
    char *id;
    char *secret;
    char *token;    /* NULL for a long-lived key */
    int64_t expiry; /* in wall-clock time, or NO_DEADLINE */
};

/* The error quotes nothing of the text. */
MUST_CHECK int aws_key_parse(const char *text, size_t size, struct aws_key *key, struct error *err);
void aws_key_free(struct aws_key *key);

/* Rewrites what a source gave as one line of that JSON, and gives its expiry. The text of a
 * `variable` may instead be the secret access key alone. The rest of the key is then in
 * $AWS_ACCESS_KEY_ID and $AWS_SESSION_TOKEN. */
MUST_CHECK int aws_key_compact(struct buffer *text, bool variable, int64_t *expiry,
                               struct error *err);
