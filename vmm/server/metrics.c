#include "vmm/server/metrics.h"

#include <inttypes.h>
#include <stdbool.h>
#include <string.h>

#include "vmm/base/clock.h"
#include "vmm/base/memory.h"
#include "vmm/base/thread.h"

static const double bounds[] = {0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25,
                                0.5,   1,      2.5,   5,    10,    30,   60,  300};

struct series {
    const struct metric *metric;
    bool is_histogram;
    uint64_t count;
    double sum;
    uint64_t within[ARRAY_LEN(bounds)];
    struct series *next; /* those of one metric are together */
    char labels[];
};

static pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER;
static struct series *all;

static struct series *find(const struct metric *metric, const char *labels)
{
    struct series **slot = &all;

    while (*slot && (*slot)->metric != metric)
        slot = &(*slot)->next;
    for (; *slot && (*slot)->metric == metric; slot = &(*slot)->next) {
        if (!strcmp((*slot)->labels, labels))
            return *slot;
    }
    struct series *series = memory_new(1, sizeof(*series) + strlen(labels) + 1);
    series->metric = metric;
    series->next = *slot;
    memcpy(series->labels, labels, strlen(labels) + 1);
    return *slot = series;
}

void metrics_count(const struct metric *counter, const char *labels)
{
    HOLD(&mutex);

    find(counter, labels)->count++;
}

void metrics_observe(const struct metric *histogram, const char *labels, int64_t nanoseconds)
{
    HOLD(&mutex);
    struct series *series = find(histogram, labels);
    const double seconds = (double)nanoseconds / (double)SECOND;

    series->is_histogram = true;
    series->count++;
    series->sum += seconds;
    for (size_t i = 0; i < ARRAY_LEN(bounds); i++)
        series->within[i] += seconds <= bounds[i];
}

static void print_heading(struct buffer *page, const char *name, const char *help, const char *type)
{
    buffer_printf(page, "# HELP %s %s\n# TYPE %s %s\n", name, help, name, type);
}

static void print_name(struct buffer *page, const struct series *series, const char *suffix)
{
    buffer_printf(page, *series->labels ? "%s%s{%s} " : "%s%s%s ", series->metric->name, suffix,
                  series->labels);
}

static void print_histogram(struct buffer *page, const struct series *series)
{
    for (size_t i = 0; i <= ARRAY_LEN(bounds); i++) {
        buffer_printf(page, "%s_bucket{%s%sle=", series->metric->name, series->labels,
                      *series->labels ? "," : "");
        if (i < ARRAY_LEN(bounds))
            buffer_printf(page, "\"%g\"} %" PRIu64 "\n", bounds[i], series->within[i]);
        else
            buffer_printf(page, "\"+Inf\"} %" PRIu64 "\n", series->count);
    }
    print_name(page, series, "_sum");
    buffer_printf(page, "%.6f\n", series->sum);
}

void metrics_print(struct buffer *page)
{
    HOLD(&mutex);
    const struct metric *last = NULL;

    for (const struct series *series = all; series; series = series->next) {
        if (!last || series->metric != last)
            print_heading(page, series->metric->name, series->metric->help,
                          series->is_histogram ? "histogram" : "counter");
        last = series->metric;
        if (series->is_histogram)
            print_histogram(page, series);
        print_name(page, series, series->is_histogram ? "_count" : "");
        buffer_printf(page, "%" PRIu64 "\n", series->count);
    }
}

void metrics_print_gauge(struct buffer *page, const char *name, const char *help, uint64_t value)
{
    print_heading(page, name, help, "gauge");
    buffer_printf(page, "%s %" PRIu64 "\n", name, value);
}
