/*
 * The hunks of a unified diff, by Myers's algorithm in linear space ("An O(ND) Difference Algorithm
 * and Its Variations", 1986). A guest chooses the text, so the search has a budget. Past it, the
 * lines still in question are replaced whole: the diff is longer, but just as right.
 */
#pragma once

#include "vmm/base/buffer.h"

/* The most lines that either text may have. */
#define LINE_DIFF_LINES_MAX 2000000
/* A budget's first value. Each diff adds to it in proportion to its lines. */
#define LINE_DIFF_STEPS 100000000

size_t line_count(const struct buffer *text);

/* Appends the hunks, with three lines of context. */
void line_diff(const struct buffer *old, const struct buffer *new, int64_t *budget,
               struct buffer *hunks);
