/* Where a secret goes among a request's headers. */
#pragma once

#include "vmm/base/buffer.h"
#include "vmm/base/json.h"

/* Puts `value` in the placeholder's place, in the credential headers of `fields` (http.h). Sets the
 * secret's own header if the placeholder is in none. A policy that describes that header allows no
 * other, and no Basic credentials of the guest's. Whatever else the guest put in the secret's own
 * header is dropped. `secret` is its entry in the plan. Adds the Basic credentials that it makes to
 * `patterns`. */
void placeholder_replace(json_object *secret, const char *value, struct buffer *fields,
                         struct buffer *patterns);

/* The base64 of Basic authentication. Free it with free(). */
MUST_CHECK char *placeholder_encode_basic(const char *user, const char *password);
