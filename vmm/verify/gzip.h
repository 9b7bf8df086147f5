/* Short texts as gzip. Each function appends at most GZIP_SIZE_MAX bytes. */
#pragma once

#include "vmm/base/buffer.h"

#define GZIP_SIZE_MAX (8 * KIB)

MUST_CHECK int gzip_deflate(struct buffer *out, const char *text, struct error *err);
/* Appends as much as can be inflated, so `body` may be cut short or damaged. */
void gzip_inflate(struct buffer *out, const struct buffer *body);
