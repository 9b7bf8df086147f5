/* Counts texts in bounded memory, in the order in which they first came. */
#pragma once

#include "vmm/base/json.h"

#define TALLY_TEXTS_MAX 100
#define TALLY_TEXT_MAX 600 /* bytes: a longer one is cut */

/* All zeros is an empty one. */
struct tally {
    json_object *counts; /* by text; NULL while it is empty */
    uint64_t others;     /* how often a text came that there was no room for */
    uint64_t total;
};

PRINTF_LIKE(2, 3) void tally_add(struct tally *tally, const char *format, ...);
void tally_free(struct tally *tally);
