/* Counters and histograms, in Prometheus's text format. Any thread may call these. */
#pragma once

#include "vmm/base/buffer.h"

/* A constant. Its address identifies it. */
struct metric {
    const char *name;
    const char *help;
};

/* `labels` is as between the braces, or "". It must come from a small set: never from a client. */
void metrics_count(const struct metric *counter, const char *labels);
void metrics_observe(const struct metric *histogram, const char *labels, int64_t nanoseconds);

/* These append to a page: all counters and histograms, or one gauge that the caller measures. Like
 * the JSON builders, they abort if memory runs out. */
void metrics_print(struct buffer *page);
void metrics_print_gauge(struct buffer *page, const char *name, const char *help, uint64_t value);
