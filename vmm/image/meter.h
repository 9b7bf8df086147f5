/* A progress bar on stderr. All zeros is one that draws nothing. */
#pragma once

#include <stdbool.h>
#include <stdint.h>

struct meter {
    const char *verb;
    const char *subject;
    int64_t next_draw;
    bool drawn;
};

/* Does nothing unless stderr is a terminal. The strings are borrowed. */
void meter_start(struct meter *meter, const char *verb, const char *subject);
/* In bytes. A total of 0 is unknown. Draws at most ten times a second. */
void meter_show(struct meter *meter, uint64_t done, uint64_t total);
/* Leaves the line empty. */
void meter_clear(struct meter *meter);

/* A size to one decimal place: "12.5 MiB". */
struct meter_size {
    char text[32];
};
struct meter_size meter_format_size(uint64_t bytes);
