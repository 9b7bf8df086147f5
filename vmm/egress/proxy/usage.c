/* Counts requests and bytes against the sandbox's limits, and reports each request. */
#include <inttypes.h>
#include <stdatomic.h>
#include <stdio.h>
#include <string.h>

#include "vmm/base/message.h"
#include "vmm/base/sha256.h"
#include "vmm/base/units.h"
#include "vmm/egress/proxy/session.h"
#include "vmm/egress/worker.h"

/* A guest makes as many requests as it likes, so the record of each must be small. Paths over
 * SHORT_PATH_MAX share LONG_PATHS_ROOM bytes. One that does not fit is recorded as its start and a
 * hash, which take about as much room as a short path. */
#define SHORT_PATH_MAX 200
#define LONG_PATHS_ROOM (256 * KIB)
#define PATH_START 96

static _Atomic uint64_t last_number;
static _Atomic uint64_t requests;
static _Atomic uint64_t bytes;
static _Atomic uint64_t long_path_bytes;

static int report(struct usage *usage, enum broker_event_type type)
{
    struct broker_event *entry = &usage->entry;

    entry->type = type;
    if (entry->number == 0)
        entry->number = ++last_number;
    return message_send(EGRESS_CONTROL_FD, entry, sizeof(*entry), NULL, 0);
}

void egress_usage_begin(struct usage *usage, const struct session *session)
{
    memset(usage, 0, sizeof(*usage));
    usage->plan = session->plan;
    usage->entry.rule = -1;
    if (session->connected)
        usage->entry.endpoint = session->fixed.endpoint;
}

void egress_usage_describe(struct usage *usage, const struct endpoint *endpoint, const char *method,
                           const char *path)
{
    struct broker_event *entry = &usage->entry;
    const size_t size = strlen(path);
    const bool is_whole = size <= SHORT_PATH_MAX ||
                          (size < sizeof(entry->path) &&
                           atomic_fetch_add(&long_path_bytes, size) + size <= LONG_PATHS_ROOM);

    entry->endpoint = *endpoint;
    snprintf(entry->method, sizeof(entry->method), "%s", method);
    entry->path_size = is_whole ? 0 : size;
    snprintf(entry->path, sizeof(entry->path), "%.*s", is_whole ? (int)size : PATH_START, path);
    if (entry->path_size)
        memcpy(entry->path_sha256, sha256_of(path, size).bytes, sizeof(entry->path_sha256));
}

int egress_usage_charge(struct usage *usage, size_t sent, size_t received, struct error *err)
{
    const uint64_t cap = (uint64_t)plan_number(usage->plan, "max_bytes");

    if (atomic_fetch_add(&bytes, sent + received) + sent + received > cap && cap)
        return fail(err, ERROR_DENIED, "the sandbox has moved all of its %s (network.max_bytes)",
                    units_format_size(cap).text);
    usage->entry.sent += sent;
    usage->entry.received += received;
    return 0;
}

int egress_usage_allow(struct usage *usage, size_t rule, bool counts, struct error *err)
{
    const uint64_t cap = (uint64_t)plan_number(usage->plan, "max_requests");

    if (!worker_use_endpoint(&usage->entry.endpoint))
        return fail(err, ERROR_DENIED, REASON_HOST);
    if (egress_usage_charge(usage, 0, 0, err) < 0)
        return -1;
    if (counts && ++requests > cap)
        return fail(err, ERROR_DENIED,
                    "the sandbox has made all of its %" PRIu64 " requests (network.max_requests)",
                    cap);
    usage->entry.rule = (int32_t)rule;
    if (report(usage, BROKER_ALLOWED) < 0)
        return fail_errno(err, "cannot put the request on record");
    usage->allowed = true;
    return 0;
}

void egress_usage_end(struct usage *usage, const struct error *failure)
{
    struct broker_event *entry = &usage->entry;

    snprintf(entry->reason, sizeof(entry->reason), "%.255s", failure ? failure->message : "");
    if (failure && (!usage->allowed || failure->code == ERROR_DENIED))
        report(usage, BROKER_DENIED);
    if (usage->allowed)
        report(usage, BROKER_ENDED);
    usage->allowed = false;
}
