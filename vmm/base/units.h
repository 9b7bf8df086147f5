/* Sizes and durations as people write them. Case and spaces do not matter. */
#pragma once

#include "vmm/base/error.h"

/* Bytes, from "4096", "512M", "1.5GiB": K, M, G or T, in powers of 1024, optionally followed by
 * "iB" or "B". Zero is accepted. Fails with ERROR_BAD_USAGE, in a message that quotes `text`. */
MUST_CHECK int units_parse_size(const char *text, uint64_t *bytes, struct error *err);

/* Nanoseconds, from "90" (seconds), "1.5s", "1h30m": ms, s, m, h or d. At most 100 years, so that
 * it can be added to a time. Zero is accepted. Fails like units_parse_size(). */
MUST_CHECK int units_parse_duration(const char *text, int64_t *nanoseconds, struct error *err);

/* The value in the largest unit that divides it: "512M", "90s". */
struct units_text {
    char text[32];
};
struct units_text units_format_size(uint64_t bytes);
struct units_text units_format_duration(int64_t nanoseconds);
