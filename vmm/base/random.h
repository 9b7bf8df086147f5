/* Names and secrets that nobody can guess. */
#pragma once

#include <stddef.h>

/* Writes `digits` random lower-case hex digits, an even number, and a NUL. Aborts if getrandom()
 * fails, which happens only on kernels far older than the jail needs. */
void random_hex(char *text, size_t digits);
