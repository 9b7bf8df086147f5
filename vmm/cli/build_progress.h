/* Shows a build's steps on stderr. A Dockerfile's text and a command's output stay text. */
#pragma once

#include "vmm/base/buffer.h"
#include "vmm/image/build/build.h"

enum progress_style {
    PROGRESS_NONE,     /* only the end of a failed step's output */
    PROGRESS_PLAIN,    /* every line, for a log */
    PROGRESS_TERMINAL, /* a line for each step, and the last lines of the one that runs */
};

/* Set the style, and leave the rest zero. */
struct build_progress {
    enum progress_style style;
    struct buffer line; /* of output, so far */
    struct buffer tail; /* the step's last lines, ready to print */
    size_t tail_lines;
    bool after_return;
    unsigned drawn; /* rows that the next drawing replaces */
};
void build_progress_free(struct build_progress *progress);

/* For struct build_hooks, with a struct build_progress as its context. */
void build_progress_report(void *context, const struct build_event *event);
