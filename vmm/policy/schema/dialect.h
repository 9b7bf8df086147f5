/* Rewrites an ECMA-262 regular expression so that it means the same to PCRE2. */
#pragma once

#include "vmm/base/buffer.h"

/* `text` is valid UTF-8, and is followed by a NUL. Errors that both dialects share, such as an
 * unclosed group, are left for PCRE2 to find. */
MUST_CHECK int dialect_translate(const char *text, size_t size, struct buffer *out,
                                 struct error *err);
