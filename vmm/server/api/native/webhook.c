#include "vmm/server/api/native/webhook.h"

#include <stdio.h>
#include <string.h>
#include <sys/queue.h>

#include "vmm/base/calendar.h"
#include "vmm/base/thread.h"
#include "vmm/server/api/native/webhook_post.h"
#include "vmm/server/front.h"
#include "vmm/server/log.h"
#include "vmm/server/metrics.h"

/* For each key, so that one slow host holds up no other key's notices. */
#define SENDING_MAX 8
#define WAITING_MAX 10000

static const int64_t retry_delays[] = {1 * SECOND, 5 * SECOND, 30 * SECOND, 120 * SECOND,
                                       600 * SECOND};

struct notice {
    TAILQ_ENTRY(notice) link;
    struct outbox *outbox;
    char id[SANDBOX_ID_SIZE];
    char *url;
    struct buffer body;
    size_t attempts;
    int64_t due;
};

struct outbox {
    char owner[sizeof(((struct tenant *)NULL)->id)];
    TAILQ_HEAD(, notice) waiting;
    size_t count; /* these two include the notices that are being sent */
    uint64_t bytes;
    size_t sending;
    struct outbox *next;
};

static const struct metric attempts_total = {"mayfly_webhook_attempts_total",
                                             "Attempts to deliver a webhook, by outcome."};

static pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER;
static struct outbox *outboxes;
static size_t busy;

static void notice_free(struct notice **freed)
{
    SCOPED_FREE struct notice *notice = TAKE(*freed);

    if (!notice)
        return;
    free(notice->url);
    buffer_free(&notice->body);
}

/* The URL is left out: its path or query may be a secret. */
static void record(const char *id, const char *outcome, const struct error *err)
{
    json_object *details = json_new_object();
    char labels[64];

    snprintf(labels, sizeof(labels), "outcome=\"%s\"", outcome);
    metrics_count(&attempts_total, labels);
    json_set_text(details, "id", id);
    json_set_text(details, "outcome", outcome);
    if (err)
        json_set_text(details, "message", err->message);
    log_event("webhook", details);
}

/* Returns whether to try again. */
static bool attempt(const struct notice *notice)
{
    SCOPED_TENANT struct tenant *tenant = tenants_find(notice->outbox->owner);
    struct error err = {"denied", "the key is no longer valid"};

    if (tenant && webhook_post(tenant->policy, notice->url, notice->id, &notice->body, &err) == 0) {
        record(notice->id, "delivered", NULL);
        return false;
    }
    const bool again =
        notice->attempts < ARRAY_LEN(retry_delays) && strcmp(err.code, "denied") != 0;
    record(notice->id, again ? "retrying" : "abandoned", &err);
    return again;
}

static void start_due(struct outbox *outbox);

static void *deliver(void *argument)
{
    SCOPED(notice_free) struct notice *notice = argument;
    struct outbox *outbox = notice->outbox;
    const bool again = attempt(notice);
    HOLD(&mutex);

    outbox->sending--;
    busy--;
    if (again) {
        notice->due = clock_now() + retry_delays[notice->attempts++];
        TAILQ_INSERT_TAIL(&outbox->waiting, notice, link);
        notice = NULL;
    } else {
        outbox->count--;
        outbox->bytes -= notice->body.size;
    }
    start_due(outbox);
    return NULL;
}

static void start_due(struct outbox *outbox)
{
    const int64_t now = clock_now();
    struct error ignored;

    for (struct notice *notice = TAILQ_FIRST(&outbox->waiting), *next;
         notice && outbox->sending < SENDING_MAX; notice = next) {
        next = TAILQ_NEXT(notice, link);
        if (notice->due > now || thread_start(deliver, notice, &ignored) < 0)
            continue;
        TAILQ_REMOVE(&outbox->waiting, notice, link);
        outbox->sending++;
        busy += notice->attempts > 0;
    }
}

static struct outbox *outbox_of(const struct tenant *tenant)
{
    for (struct outbox *outbox = outboxes; outbox; outbox = outbox->next) {
        if (!strcmp(outbox->owner, tenant->id))
            return outbox;
    }
    struct outbox *made = malloc(sizeof(*made));
    if (!made)
        return NULL;
    *made = (struct outbox){.waiting = TAILQ_HEAD_INITIALIZER(made->waiting), .next = outboxes};
    memcpy(made->owner, tenant->id, sizeof(made->owner));
    return outboxes = made;
}

static int enqueue(const struct tenant *tenant, struct notice **notice, struct error *err)
{
    HOLD(&mutex);
    struct outbox *outbox = outbox_of(tenant);

    if (!outbox)
        return fail_memory(err);
    if (outbox->count >= WAITING_MAX || outbox->bytes > service.stored_max)
        return fail(err, "overloaded", "too many of this key's notices are undelivered");
    struct notice *taken = TAKE(*notice);
    taken->outbox = outbox;
    outbox->count++;
    outbox->bytes += taken->body.size;
    busy++;
    TAILQ_INSERT_TAIL(&outbox->waiting, taken, link);
    start_due(outbox);
    return 0;
}

void webhook_send(const struct tenant *tenant, const char *url, const char *id, const char *result,
                  size_t size)
{
    SCOPED(notice_free) struct notice *notice = calloc(1, sizeof(*notice));
    struct error err = {"host_error", "the host is out of memory"};

    if (notice)
        snprintf(notice->id, sizeof(notice->id), "%s", id);
    if (!notice || !(notice->url = strdup(url)) ||
        buffer_printf(&notice->body, &err,
                      "{\"type\":\"run.finished\",\"timestamp\":\"%s\",\"data\":",
                      calendar_format(calendar_now()).text) < 0 ||
        buffer_append(&notice->body, result, size, &err) < 0 ||
        buffer_append(&notice->body, "}", 1, &err) < 0 || enqueue(tenant, &notice, &err) < 0)
        record(id, "abandoned", &err);
}

void webhooks_tick(void)
{
    HOLD(&mutex);

    for (struct outbox *outbox = outboxes; outbox; outbox = outbox->next)
        start_due(outbox);
}

size_t webhooks_busy(void)
{
    HOLD(&mutex);

    return busy;
}
