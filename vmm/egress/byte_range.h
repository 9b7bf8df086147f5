/*
 * Ranges of a response that is scrubbed (RFC 9110, section 14). A secret that is fetched in pieces
 * matches no pattern, so the upstream is asked for a margin on each side, which is scrubbed with
 * the rest and then cut off.
 */
#pragma once

#include <stdbool.h>
#include <stdint.h>

#include "vmm/base/macros.h"

#define BYTE_RANGE_TEXT_SIZE 80

/* With no more than a margin, it is the whole. */
struct byte_range {
    uint64_t margin;
    uint64_t first;
    uint64_t count; /* 0 for all the rest */
    bool from_end;  /* it is the last `count` bytes */
};

/* Reads the value of Range, and writes the wider one. False unless it is one range of bytes. */
bool byte_range_widen(struct byte_range *range, const char *asked,
                      char wider[BYTE_RANGE_TEXT_SIZE]);

/* The guest's part of a 206. */
struct byte_cut {
    uint64_t skip;
    uint64_t keep;                   /* 0 if the range starts past the end, which is a 416 */
    char text[BYTE_RANGE_TEXT_SIZE]; /* its Content-Range */
};

/* `sent` is the upstream's Content-Range. False unless some of the range came with its margins. */
MUST_CHECK bool byte_range_narrow(const struct byte_range *range, const char *sent,
                                  struct byte_cut *cut);
