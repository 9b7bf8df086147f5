/* Base64, as in RFC 4648 section 4. */
#pragma once

#include "vmm/base/buffer.h"

void base64_append(struct buffer *buffer, const void *data, size_t size);
/* With the URL-safe alphabet of section 5, and no padding. */
void base64url_append(struct buffer *buffer, const void *data, size_t size);
/* Appends the bytes. The URL-safe alphabet, white space and missing padding are accepted.
 * Fails with ERROR_BAD_BASE64. */
MUST_CHECK int base64_decode(struct buffer *buffer, const char *text, size_t size,
                             struct error *err);
