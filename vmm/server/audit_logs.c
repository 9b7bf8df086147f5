#include "vmm/server/audit_logs.h"

#include <poll.h>

#include "vmm/audit/probe.h"
#include "vmm/base/memory.h"
#include "vmm/base/thread.h"
#include "vmm/server/log.h"

/* The logs are probed this often, and also whenever audit_logs_check() asks. */
#define PROBE_INTERVAL (5 * SECOND)
/* Anybody can ask, so after each round the thread rests this many times as long as it worked. */
#define REST_FACTOR 20
#define REST_MAX (1 * SECOND)
/* How long a check waits for a fresh result, before it goes by the last one. */
#define FRESH_WAIT (25 * MILLISECOND)
/* A round that takes longer has met a disk that hangs, or a writer that keeps the log locked. */
#define STUCK_AFTER (10 * SECOND)

static struct {
    pthread_mutex_t lock;
    pthread_cond_t asked_for;
    pthread_cond_t finished;
    int64_t asked;      /* clock_now() times: of the latest check, */
    int64_t began;      /* of the round under way, or else NO_DEADLINE, */
    int64_t last_began; /* and of the last one that has finished */
    enum error_code failure;
} probing = {PTHREAD_MUTEX_INITIALIZER, PTHREAD_COND_INITIALIZER, PTHREAD_COND_INITIALIZER,
             .began = NO_DEADLINE};

struct audit_settings audit_logs_settings(const struct tenant *tenant)
{
    struct audit_settings settings = {service.audit_file, .key_file = service.audit_key_file};

    policy_complete_audit(tenant->policy, &settings);
    return settings;
}

json_object *audit_logs_list(void)
{
    SCOPED_JSON json_object *seen = json_new_object();
    json_object *paths = json_new_array();
    char path[PATH_MAX];
    struct error ignored;

    for (size_t i = 0;; i++) {
        SCOPED_TENANT struct tenant *tenant = tenants_at_policy(i);
        if (!tenant)
            return paths;
        const struct audit_settings settings = audit_logs_settings(tenant);
        if (audit_locate(&settings, path, &ignored) < 0 || json_get_flag(seen, path))
            continue;
        json_set_flag(seen, path, true);
        json_append_text(paths, path);
    }
}

int audit_logs_record(const struct http_call *call, const char *event, json_object *details,
                      struct error *err)
{
    const struct audit_settings settings = audit_logs_settings(call->tenant);
    SCOPED_AUDIT struct audit log = AUDIT_NONE;
    SCOPED_JSON json_object *taken = details;

    json_set(taken, "caller", front_describe_caller(call));
    if (audit_open(&log, &settings, err) < 0 || audit_add(&log, event, NULL, taken, err) < 0 ||
        audit_flush(&log, err) < 0)
        return -1;
    return audit_sync(&log, err);
}

static int probe_all(struct error *err)
{
    SCOPED_JSON json_object *seen = json_new_object();

    for (size_t i = 0;; i++) {
        SCOPED_TENANT struct tenant *tenant = tenants_at_policy(i);
        if (!tenant)
            return 0;
        const struct audit_settings settings = audit_logs_settings(tenant);
        SCOPED_FREE char *pair =
            text_format("%s\n%s", settings.path ?: "", settings.key_file ?: "");
        if (!json_get_flag(seen, pair) && audit_probe(&settings, err) < 0)
            return -1;
        json_set_flag(seen, pair, true);
    }
}

static void probe_and_publish(int64_t began)
{
    struct error err;
    const enum error_code failure = probe_all(&err) < 0 ? err.code : ERROR_NONE;

    /* Only this thread writes the member, so it may read it with no lock. */
    if (failure && failure != probing.failure)
        log_failure("audit_probe_failed", &err);
    else if (failure != probing.failure)
        log_event("audit_recovered", NULL);
    HOLD(&probing.lock);
    probing.failure = failure;
    probing.last_began = began;
    probing.began = NO_DEADLINE;
    pthread_cond_broadcast(&probing.finished);
}

/* Returns the time at which the round begins. */
static int64_t await_round(void)
{
    HOLD(&probing.lock);
    const int64_t due = probing.last_began + PROBE_INTERVAL;

    while (probing.asked <= probing.last_began && clock_now() < due)
        condition_wait(&probing.asked_for, &probing.lock, due);
    return probing.began = clock_now();
}

static _Noreturn void *probe_main(void *unused)
{
    (void)unused;
    for (;;) {
        const int64_t began = await_round();

        probe_and_publish(began);
        poll(NULL, 0, (int)(MIN((clock_now() - began) * REST_FACTOR, REST_MAX) / MILLISECOND));
    }
}

int audit_logs_watch(struct error *err)
{
    probing.asked = clock_now();
    return thread_start(probe_main, NULL, err);
}

int audit_logs_check(struct error *err)
{
    HOLD(&probing.lock);
    const int64_t now = probing.asked = clock_now();

    if (now - probing.began > STUCK_AFTER)
        return fail(err, ERROR_AUDIT_ERROR, "an audit log is locked, or its disk does not answer");
    pthread_cond_signal(&probing.asked_for);
    while (probing.last_began < now && clock_now() < now + FRESH_WAIT)
        condition_wait(&probing.finished, &probing.lock, now + FRESH_WAIT);
    if (probing.failure)
        return fail(err, probing.failure,
                    "an audit log cannot be written: the server's log says why");
    return 0;
}
