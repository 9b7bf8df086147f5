/* Code points in UTF-8. */
#pragma once

#include "vmm/base/buffer.h"

#define UNICODE_REPLACEMENT 0xfffd

/* Reads the code point at the start of `size` bytes, and returns its length. Returns 0 for
 * anything that RFC 3629 forbids: a cut sequence, an overlong one, or a surrogate. */
size_t unicode_decode(const char *text, size_t size, uint32_t *point);
void unicode_append(struct buffer *buffer, uint32_t point);

/* Appends text with U+FFFD for each bad byte. */
void unicode_append_valid(struct buffer *buffer, const char *text, size_t size);
/* The same, and with a JSON escape for whatever could steer a terminal or hide from its reader:
 * controls, direction overrides and invisible characters. */
void unicode_append_visible(struct buffer *buffer, const char *text, size_t size);

/* Appends a text file's content without its byte order mark. If that mark is UTF-16's, the content
 * is converted to UTF-8. Other content is not checked. */
MUST_CHECK int unicode_append_file(struct buffer *buffer, const char *data, size_t size,
                                   struct error *err);
