#include "vmm/server/api/native/webhook.h"

#include <poll.h>
#include <stdio.h>

#include "vmm/base/calendar.h"
#include "vmm/base/memory.h"
#include "vmm/sandbox/spec.h"
#include "vmm/server/api/native/run_state.h"
#include "vmm/server/api/native/webhook_post.h"
#include "vmm/server/log.h"
#include "vmm/server/metrics.h"

static const int64_t retry_delays[] = {1 * SECOND, 5 * SECOND, 30 * SECOND, 120 * SECOND,
                                       600 * SECOND};

/* One attempt, which has a thread and a slot in its store's `sending`. */
struct delivery {
    struct run_store *store;
    int64_t *slot;
    json_object *row;
};

static const struct metric attempts_total = {"mayfly_webhook_attempts_total",
                                             "Attempts to deliver a webhook, by outcome."};

static atomic_size_t busy;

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

static int post(struct run_store *store, json_object *row, struct error *err)
{
    SCOPED_TENANT struct tenant *tenant = run_store_tenant(store);
    SCOPED_BUFFER struct buffer body = {0};

    if (!tenant)
        return fail(err, ERROR_DENIED, "the key is no longer valid");
    buffer_printf(&body, "{\"type\":\"run.finished\",\"timestamp\":\"%s\",\"data\":",
                  calendar_format(spec_number(row, "finished")).text);
    for (const size_t head = body.size; body.size - head < (size_t)spec_number(row, "size");) {
        if (run_store_read_result(store, spec_number(row, "number"), body.size - head, &body, err) <
            0)
            return -1;
    }
    body.data[body.size - 1] = '}'; /* in place of the result's newline */
    return webhook_post(tenant->policy, json_get_text(row, "webhook"), json_get_text(row, "id"),
                        &body, err);
}

static void *deliver(void *argument)
{
    SCOPED_FREE struct delivery *delivery = argument;
    SCOPED_JSON json_object *row = delivery->row;
    struct run_store *store = delivery->store;
    const size_t attempts = (size_t)spec_number(row, "attempts");
    struct error err;
    const bool failed = post(store, row, &err) < 0;
    const bool again = failed && attempts < ARRAY_LEN(retry_delays) && err.code != ERROR_DENIED;
    struct error unstored;
    const int noted = run_store_note_attempt(
        store, *delivery->slot, again ? calendar_now() + retry_delays[attempts] : 0, &unstored);

    log_attempt(json_get_text(row, "id"),
                !failed ? "delivered"
                : again ? "retrying"
                        : "abandoned",
                failed ? &err : NULL);
    /* The webhook is still due, so wait before it is sent again. */
    if (noted < 0) {
        log_failure("store_failed", &unstored);
        poll(NULL, 0, 30 * SECOND / MILLISECOND);
    }
    HOLD(&store->mutex);
    *delivery->slot = 0;
    if (!runs_are_suspended())
        webhooks_send_due(store);
    busy--;
    return NULL;
}

static int64_t *find_slot(struct run_store *store, int64_t number)
{
    for (size_t i = 0; i < ARRAY_LEN(store->sending); i++) {
        if (store->sending[i] == number)
            return &store->sending[i];
    }
    return NULL;
}

void webhooks_send_due(struct run_store *store)
{
    HOLD(&store->mutex);
    struct error ignored;
    SCOPED_JSON json_object *rows =
        find_slot(store, 0) ? run_store_due_webhooks(store, &ignored) : NULL;

    for (size_t i = 0; i < json_length(rows) && find_slot(store, 0); i++) {
        json_object *row = json_object_array_get_idx(rows, i);
        if (find_slot(store, spec_number(row, "number")))
            continue;
        struct delivery *delivery = memory_new(1, sizeof(*delivery));
        *delivery = (struct delivery){store, find_slot(store, 0), json_copy(row)};
        *delivery->slot = spec_number(row, "number");
        busy++;
        if (thread_start(deliver, delivery, &ignored) == 0)
            continue;
        busy--;
        *delivery->slot = 0;
        json_release(&delivery->row);
        free(delivery);
    }
}

size_t webhooks_busy(void)
{
    return busy;
}
