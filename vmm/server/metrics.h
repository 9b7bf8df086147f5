/* Counters, gauges and histograms, in Prometheus's text format. Any thread may call these. */
#pragma once

#include "vmm/base/buffer.h"
#include "vmm/server/tenant.h"

/* A constant. Its name begins "mayfly_". It is a counter if that ends in "_total". */
struct metric {
    const char *name;
    const char *help;
};

/* `labels` is as between the braces, or "". It must come from a small set: never from a client. */
void metrics_count(const struct metric *counter, const char *labels);
void metrics_observe(const struct metric *histogram, const char *labels, int64_t nanoseconds);

/* These change two series: the total, mayfly_NAME, and the key's own, mayfly_key_NAME. A gauge's
 * `amount` may be negative. */
void metrics_count_for(const struct metric *counter, const struct tenant *tenant,
                       const char *labels);
void metrics_add_for(const struct metric *metric, const char *key_id, const char *key_name,
                     const char *labels, double amount);

/* Appends the totals to a page, and the series of the key `key_id`, or of every key if that is
 * NULL. */
void metrics_print(struct buffer *page, const char *key_id);
/* Appends one gauge that the caller measures. */
void metrics_print_gauge(struct buffer *page, const char *name, const char *help, uint64_t value);
