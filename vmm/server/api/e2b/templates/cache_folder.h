/* A folder of files that may be dropped, the least recently used first. A file that someone holds
 * an flock() on stays. */
#pragma once

#include <stdint.h>

struct cache_usage {
    uint64_t size;
    uint64_t count;
};

/* Drops files that were last changed before the calendar time `before`, until the folder is within
 * `limit`. Returns what is left. */
struct cache_usage cache_folder_trim(int folder, struct cache_usage limit, int64_t before);
