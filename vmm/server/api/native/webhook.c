#include "vmm/server/api/native/webhook.h"

#include <stdio.h>
#include <string.h>
#include <sys/queue.h>

#include "vmm/base/calendar.h"
#include "vmm/base/memory.h"
#include "vmm/base/thread.h"
#include "vmm/server/api/native/webhook_post.h"
#include "vmm/server/front.h"
#include "vmm/server/log.h"
#include "vmm/server/metrics.h"

/* For each key, so that one slow host holds up no other key's webhooks. */
#define SENDING_MAX 8
#define WAITING_MAX 10000

static const int64_t retry_delays[] = {1 * SECOND, 5 * SECOND, 30 * SECOND, 120 * SECOND,
                                       600 * SECOND};

struct queued_webhook {
    TAILQ_ENTRY(queued_webhook) link;
    struct webhook_queue *queue;
    char id[SANDBOX_ID_SIZE];
    char *url;
    struct buffer body;
    size_t attempts;
    int64_t due;
};

struct webhook_queue {
    char owner[sizeof(((struct tenant *)NULL)->id)];
    TAILQ_HEAD(, queued_webhook) waiting;
    size_t count; /* these two include the webhooks that are being sent */
    uint64_t bytes;
    size_t sending;
    struct webhook_queue *next;
};

static const struct metric attempts_total = {"mayfly_webhook_attempts_total",
                                             "Attempts to deliver a webhook, by outcome."};

static pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER;
static struct webhook_queue *webhook_queues;
static size_t busy;

static void queued_webhook_free(struct queued_webhook **freed)
{
    SCOPED_FREE struct queued_webhook *webhook = TAKE(*freed);

    if (!webhook)
        return;
    free(webhook->url);
    buffer_free(&webhook->body);
}

/* Logs and counts an attempt. The URL is left out: its path or query may be a secret. */
static void log_attempt(const char *id, const char *outcome, const struct error *err)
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
static bool attempt(const struct queued_webhook *webhook)
{
    SCOPED_TENANT struct tenant *tenant = tenants_find(webhook->queue->owner);
    struct error err = {ERROR_DENIED, "the key is no longer valid"};

    if (tenant &&
        webhook_post(tenant->policy, webhook->url, webhook->id, &webhook->body, &err) == 0) {
        log_attempt(webhook->id, "delivered", NULL);
        return false;
    }
    const bool again = webhook->attempts < ARRAY_LEN(retry_delays) && err.code != ERROR_DENIED;
    log_attempt(webhook->id, again ? "retrying" : "abandoned", &err);
    return again;
}

static void start_due(struct webhook_queue *queue);

static void *deliver(void *argument)
{
    SCOPED(queued_webhook_free) struct queued_webhook *webhook = argument;
    struct webhook_queue *queue = webhook->queue;
    const bool again = attempt(webhook);
    HOLD(&mutex);

    queue->sending--;
    busy--;
    if (again) {
        webhook->due = clock_now() + retry_delays[webhook->attempts++];
        TAILQ_INSERT_TAIL(&queue->waiting, webhook, link);
        webhook = NULL;
    } else {
        queue->count--;
        queue->bytes -= webhook->body.size;
    }
    start_due(queue);
    return NULL;
}

static void start_due(struct webhook_queue *queue)
{
    const int64_t now = clock_now();
    struct error ignored;

    for (struct queued_webhook *webhook = TAILQ_FIRST(&queue->waiting), *next;
         webhook && queue->sending < SENDING_MAX; webhook = next) {
        next = TAILQ_NEXT(webhook, link);
        if (webhook->due > now || thread_start(deliver, webhook, &ignored) < 0)
            continue;
        TAILQ_REMOVE(&queue->waiting, webhook, link);
        queue->sending++;
        busy += webhook->attempts > 0;
    }
}

static struct webhook_queue *webhook_queue_of(const struct tenant *tenant)
{
    for (struct webhook_queue *queue = webhook_queues; queue; queue = queue->next) {
        if (!strcmp(queue->owner, tenant->id))
            return queue;
    }
    struct webhook_queue *made = memory_new(1, sizeof(*made));
    *made = (struct webhook_queue){.waiting = TAILQ_HEAD_INITIALIZER(made->waiting),
                                   .next = webhook_queues};
    memcpy(made->owner, tenant->id, sizeof(made->owner));
    return webhook_queues = made;
}

static int enqueue(const struct tenant *tenant, struct queued_webhook **webhook, struct error *err)
{
    HOLD(&mutex);
    struct webhook_queue *queue = webhook_queue_of(tenant);

    if (queue->count >= WAITING_MAX || queue->bytes > service.stored_max)
        return fail(err, ERROR_OVERLOADED, "too many of this key's notices are undelivered");
    struct queued_webhook *taken = TAKE(*webhook);
    taken->queue = queue;
    queue->count++;
    queue->bytes += taken->body.size;
    busy++;
    TAILQ_INSERT_TAIL(&queue->waiting, taken, link);
    start_due(queue);
    return 0;
}

void webhook_send(const struct tenant *tenant, const char *url, const char *id, const char *result,
                  size_t size)
{
    SCOPED(queued_webhook_free)
    struct queued_webhook *webhook = memory_new(1, sizeof(*webhook));
    struct error err;

    snprintf(webhook->id, sizeof(webhook->id), "%s", id);
    webhook->url = text_copy(url);
    buffer_printf(&webhook->body, "{\"type\":\"run.finished\",\"timestamp\":\"%s\",\"data\":",
                  calendar_format(calendar_now()).text);
    buffer_append(&webhook->body, result, size);
    buffer_append(&webhook->body, "}", 1);
    if (enqueue(tenant, &webhook, &err) < 0)
        log_attempt(id, "abandoned", &err);
}

void webhooks_tick(void)
{
    HOLD(&mutex);

    for (struct webhook_queue *queue = webhook_queues; queue; queue = queue->next)
        start_due(queue);
}

size_t webhooks_busy(void)
{
    HOLD(&mutex);

    return busy;
}
