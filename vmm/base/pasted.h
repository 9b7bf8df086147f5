/* Keys and secrets as people paste them into variables, headers and files. */
#pragma once

#include <stddef.h>

/*
 * Finds the text without what surrounds it: spaces, tabs, line endings, UTF-8 byte order marks,
 * no-break spaces and zero-width spaces. Returns its start, and leaves its length in *size.
 */
const char *pasted_trim(const char *text, size_t *size);

/*
 * The same for a file's bytes, in place. ASCII that was saved as UTF-16 with a byte order mark, as
 * Windows PowerShell's `>` does, is converted first. Returns the new size, and zeroes the rest.
 */
size_t pasted_clean(char *data, size_t size);
