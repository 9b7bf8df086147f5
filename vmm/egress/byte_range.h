/* Range requests (RFC 9110, section 14) to a host whose responses are scrubbed. A secret that is
 * fetched in pieces would match no pattern. So the upstream is asked for an extra margin on each
 * side of the range. The margins are scrubbed with the rest, and then cut off. */
#pragma once

#include <stdbool.h>
#include <stdint.h>

#include "vmm/base/macros.h"

#define BYTE_RANGE_TEXT_SIZE 80

/* The range that the guest asked for. With only `margin` set, it is the whole body. */
struct byte_range {
    uint64_t margin;
    uint64_t first;
    uint64_t count; /* 0 for all the rest */
    bool from_end;  /* it is the last `count` bytes */
};

/* Parses the Range header `asked` into `range`, and writes the value with margins to `wider`.
 * Returns false unless the header is a single range of bytes. */
bool byte_range_widen(struct byte_range *range, const char *asked,
                      char wider[BYTE_RANGE_TEXT_SIZE]);

/* The part of a 206 response's body that goes to the guest. */
struct byte_cut {
    uint64_t skip;
    uint64_t keep;                   /* 0 if the range starts past the end, which is a 416 */
    char text[BYTE_RANGE_TEXT_SIZE]; /* its Content-Range */
};

/* Works out which bytes go to the guest. `sent` is the upstream's Content-Range. Returns false
 * unless some of the range arrived with its margins. */
MUST_CHECK bool byte_range_narrow(const struct byte_range *range, const char *sent,
                                  struct byte_cut *cut);
