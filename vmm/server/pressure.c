#include "vmm/server/pressure.h"

#include <inttypes.h>
#include <stdio.h>

#include "vmm/base/memory.h"
#include "vmm/base/thread.h"
#include "vmm/sandbox/saved.h"
#include "vmm/server/log.h"
#include "vmm/server/metrics.h"

#define KILL_ANSWER_TIMEOUT (10 * SECOND)

static const struct metric evictions = {"mayfly_evictions_total",
                                        "Sandboxes ended because the server ran short."};

static const struct {
    const char *name;
    const char *lack;   /* for people */
    const char *reason; /* for the audit log */
    enum error_code code;
} kinds[PRESSURE_COUNT] = {
    [PRESSURE_MEMORY] = {"memory", "memory", "memory_pressure", ERROR_MEMORY_PRESSURE},
    [PRESSURE_DISK] = {"disk", "space in its state folder", "disk_pressure", ERROR_DISK_FULL},
};

struct eviction {
    char id[SANDBOX_ID_SIZE];
    const char *reason;
    struct error error;
};

/* Raises the share until the keys that are over it have split all that the others leave. Returns
 * UINT64_MAX if all fit. */
static uint64_t find_share(const struct holding *keys, size_t count, uint64_t limit)
{
    for (uint64_t share = 0;;) {
        uint64_t left = limit;
        size_t over = 0;

        for (const struct holding *key = keys; key < keys + count; key++) {
            over += key->total > share;
            left -= key->total > share ? 0 : key->total;
        }
        if (over == 0)
            return UINT64_MAX;
        if (left / over <= share)
            return share;
        share = left / over;
    }
}

const struct holding *pressure_choose(const struct holding *keys, size_t count, uint64_t limit,
                                      uint64_t *share)
{
    const struct holding *chosen = NULL;

    *share = find_share(keys, count, limit);
    for (const struct holding *key = keys; key < keys + count; key++) {
        if (key->largest > 0 && key->total > (chosen ? chosen->total : *share))
            chosen = key;
    }
    return chosen;
}

/* The supervisor gives the error to the sandbox's clients and to the audit log. If it does not
 * answer, client_kill() does not depend on it. */
static int end_sandbox(const struct eviction *eviction, struct error *err)
{
    SCOPED_ENTRY struct sandbox_entry entry = SANDBOX_ENTRY_NONE;
    SCOPED_LINK struct link link = {.fd = -1};
    struct frame answer;

    if (store_open(&entry, eviction->id, err) < 0)
        return -1;
    /* One that is frozen gives up its VM, and stays paused with its files. */
    if (entry.state == SANDBOX_PAUSED && !entry.is_idle)
        return saved_pause(&entry, &(struct saved_order){.disk_only = true, .cancel = -1}, err);
    json_object *request = json_new_object();
    json_set_text(request, "reason", eviction->reason);
    json_set(request, "error", control_error_json(&eviction->error));
    if (client_dial(&CLIENT_OF(&entry, -1), &link, "kill", request, err) == 0) {
        link.timeout_left = KILL_ANSWER_TIMEOUT;
        if (control_receive(&link, &answer, err) == 0)
            return 0;
    }
    return err->code == ERROR_SESSION_ENDED ? 0 : client_kill(&entry, eviction->reason, NULL, err);
}

static void *eviction_main(void *argument)
{
    SCOPED_FREE struct eviction *eviction = argument;
    struct error err;

    if (end_sandbox(eviction, &err) < 0 && err.code != ERROR_NOT_FOUND)
        log_failure("kill_failed", &err);
    return NULL;
}

int pressure_evict(enum pressure kind, const struct holding *key, uint64_t share, struct error *err)
{
    struct eviction eviction = {.reason = kinds[kind].reason};
    struct eviction *copy = memory_new(1, sizeof(*copy));
    char labels[32];

    snprintf(eviction.id, sizeof(eviction.id), "%s", key->largest_id);
    error_set(&eviction.error, kinds[kind].code,
              "the sandbox ended because the server is short of %s: its key held %" PRIu64
              "M, which is over its share of %" PRIu64 "M, and this sandbox held most (%" PRIu64
              "M). Run fewer or smaller sandboxes at once",
              kinds[kind].lack, howmany(key->total, MIB), share / MIB, howmany(key->largest, MIB));
    *copy = eviction;
    if (thread_start(eviction_main, copy, err) < 0) {
        free(copy);
        return -1;
    }
    snprintf(labels, sizeof(labels), "resource=\"%s\"", kinds[kind].name);
    metrics_add_for(&evictions, key->key_id, key->key_name, labels, 1);

    json_object *details = json_new_object();
    json_set_text(details, "id", eviction.id);
    json_set_text(details, "key", key->key_name);
    json_set_text(details, "reason", eviction.reason);
    json_set_text(details, "message", eviction.error.message);
    log_event("evicted", details);
    return 0;
}
