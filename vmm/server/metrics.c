#include "vmm/server/metrics.h"

#include <inttypes.h>
#include <search.h>
#include <string.h>

#include "vmm/base/clock.h"
#include "vmm/base/memory.h"
#include "vmm/base/thread.h"

#define PREFIX "mayfly_"

static const double bounds[] = {0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25,
                                0.5,   1,      2.5,   5,    10,    30,   60,  300};

struct series {
    const struct metric *metric;
    char *name;
    char *labels;
    char *key_id; /* NULL for a total */
    double value; /* for a histogram, the sum */
    uint64_t count;
    uint64_t *within; /* a histogram's count for each bound; otherwise NULL */
};

static pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER;
static void *tree; /* of all series, for tsearch() */

static int compare(const void *first, const void *second)
{
    const struct series *a = first;
    const struct series *b = second;

    return strcmp(a->name, b->name) ?: strcmp(a->labels, b->labels);
}

static struct series *find(const struct metric *metric, const char *name, const char *labels,
                           const char *key_id)
{
    const struct series wanted = {.name = (char *)name, .labels = (char *)labels};
    struct series **found = tfind(&wanted, &tree, compare);

    if (found)
        return *found;
    struct series *series = memory_new(1, sizeof(*series));
    *series =
        (struct series){metric, text_copy(name), text_copy(labels), .key_id = text_copy(key_id)};
    memory_require(tsearch(series, &tree, compare));
    return series;
}

void metrics_count(const struct metric *counter, const char *labels)
{
    HOLD(&mutex);

    find(counter, counter->name, labels, NULL)->value++;
}

/* A key's name has no character that a label must escape. It can be used again once the key has
 * been revoked, so the id is a label too. */
void metrics_add_for(const struct metric *metric, const char *key_id, const char *key_name,
                     const char *labels, double amount)
{
    SCOPED_FREE char *name = text_format(PREFIX "key_%s", metric->name + strlen(PREFIX));
    SCOPED_FREE char *with_key =
        text_format("key=\"%s\",key_id=\"%s\"%s%s", key_name, key_id, *labels ? "," : "", labels);
    HOLD(&mutex);

    find(metric, metric->name, labels, NULL)->value += amount;
    find(metric, name, with_key, key_id)->value += amount;
}

void metrics_count_for(const struct metric *counter, const struct tenant *tenant,
                       const char *labels)
{
    metrics_add_for(counter, tenant->id, tenant->name, labels, 1);
}

void metrics_observe(const struct metric *histogram, const char *labels, int64_t nanoseconds)
{
    HOLD(&mutex);
    struct series *series = find(histogram, histogram->name, labels, NULL);
    const double seconds = (double)nanoseconds / (double)SECOND;

    if (!series->within)
        series->within = memory_new(ARRAY_LEN(bounds), sizeof(*series->within));
    series->count++;
    series->value += seconds;
    for (size_t i = 0; i < ARRAY_LEN(bounds); i++)
        series->within[i] += seconds <= bounds[i];
}

static void print_heading(struct buffer *page, const char *name, const char *help, const char *type)
{
    buffer_printf(page, "# HELP %s %s\n# TYPE %s %s\n", name, help, name, type);
}

static void print_name(struct buffer *page, const struct series *series, const char *suffix)
{
    buffer_printf(page, *series->labels ? "%s%s{%s} " : "%s%s%s ", series->name, suffix,
                  series->labels);
}

static void print_histogram(struct buffer *page, const struct series *series)
{
    for (size_t i = 0; i <= ARRAY_LEN(bounds); i++) {
        buffer_printf(page, "%s_bucket{%s%sle=", series->name, series->labels,
                      *series->labels ? "," : "");
        if (i < ARRAY_LEN(bounds))
            buffer_printf(page, "\"%g\"} %" PRIu64 "\n", bounds[i], series->within[i]);
        else
            buffer_printf(page, "\"+Inf\"} %" PRIu64 "\n", series->count);
    }
    print_name(page, series, "_sum");
    buffer_printf(page, "%.6f\n", series->value);
    print_name(page, series, "_count");
    buffer_printf(page, "%" PRIu64 "\n", series->count);
}

static const char *type_of(const struct series *series)
{
    if (series->within)
        return "histogram";
    return strcmp(strrchr(series->name, '_'), "_total") ? "gauge" : "counter";
}

static bool is_whole(double value)
{
    return value >= (double)INT64_MAX || value <= (double)(int64_t)value;
}

struct printing {
    struct buffer *page;
    const char *key_id;
    const char *last_name;
};

static void print_series(const void *node, VISIT visit, void *context)
{
    const struct series *series = *(const struct series *const *)node;
    struct printing *printing = context;

    /* These two visits come in the tree's order, so a metric's series stay together. */
    if ((visit != postorder && visit != leaf) ||
        (series->key_id && printing->key_id && strcmp(series->key_id, printing->key_id) != 0))
        return;
    if (strcmp(series->name, printing->last_name) != 0)
        print_heading(printing->page, series->name, series->metric->help, type_of(series));
    printing->last_name = series->name;
    if (series->within) {
        print_histogram(printing->page, series);
    } else {
        print_name(printing->page, series, "");
        buffer_printf(printing->page, "%.*f\n", is_whole(series->value) ? 0 : 6, series->value);
    }
}

void metrics_print(struct buffer *page, const char *key_id)
{
    HOLD(&mutex);

    twalk_r(tree, print_series, &(struct printing){page, key_id, ""});
}

void metrics_print_gauge(struct buffer *page, const char *name, const char *help, uint64_t value)
{
    print_heading(page, name, help, "gauge");
    buffer_printf(page, "%s %" PRIu64 "\n", name, value);
}
