#include "vmm/server/api/e2b/templates/queue.h"

#include <poll.h>
#include <stdio.h>
#include <string.h>
#include <sys/eventfd.h>

#include "vmm/base/fd.h"
#include "vmm/base/memory.h"
#include "vmm/base/thread.h"
#include "vmm/protocol/guest_text.h"
#include "vmm/server/api/e2b/members.h"
#include "vmm/server/api/e2b/templates/base.h"
#include "vmm/server/api/e2b/templates/job.h"
#include "vmm/server/api/e2b/templates/record.h"
#include "vmm/server/log.h"
#include "vmm/server/metrics.h"

#define QUEUED_MAX 32 /* for each key */
#define TURN_RETRY_DELAY (100 * MILLISECOND)

struct queued_build {
    struct build_job job;
    struct held_memory held; /* for its order */
    char id[BUILD_ID_SIZE];

    /* The mutex guards these. */
    int64_t deadline;       /* once it runs */
    const char *end_reason; /* once it has been told to stop */
    struct queued_build *next;
};

static pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER;
static struct queued_build *builds; /* the oldest first */
static bool is_stopped;

static bool have_same_key(const struct queued_build *first, const struct queued_build *second)
{
    return !strcmp(first->job.tenant->volume_owner, second->job.tenant->volume_owner);
}

static int enqueue(struct queued_build *added, struct error *err)
{
    HOLD(&mutex);
    struct queued_build **end = &builds;
    size_t count = 0;

    for (; *end; end = &(*end)->next)
        count += have_same_key(*end, added);
    if (is_stopped)
        return fail(err, ERROR_DRAINING, "the server is shutting down");
    if (count >= QUEUED_MAX)
        return fail(err, ERROR_QUOTA_EXCEEDED, "the key has %d builds under way", QUEUED_MAX);
    *end = added;
    return 0;
}

static void dequeue(const struct queued_build *removed)
{
    HOLD(&mutex);

    for (struct queued_build **slot = &builds; *slot; slot = &(*slot)->next) {
        if (*slot == removed) {
            *slot = removed->next;
            return;
        }
    }
}

static void destroy(struct queued_build **destroyed)
{
    SCOPED_FREE struct queued_build *build = TAKE(*destroyed);

    if (!build)
        return;
    dequeue(build);
    build_log_close(&build->job.log);
    fd_close(&build->job.cancel);
    json_release(&build->job.order);
    json_release(&build->job.build);
    json_release(&build->job.template);
    exchange_return_held(build->held);
    free(build->job.peer);
    tenant_release(&build->job.tenant);
}

/* Under the mutex. */
static void interrupt(struct queued_build *build, const char *reason)
{
    if (build->end_reason)
        return;
    build->end_reason = reason;
    eventfd_write(build->job.cancel, 1);
}

static const char *end_reason_of(const struct queued_build *build)
{
    HOLD(&mutex);

    return build->end_reason;
}

static bool is_first_of_key(const struct queued_build *build)
{
    HOLD(&mutex);
    const struct queued_build *first = builds;

    while (!have_same_key(first, build))
        first = first->next;
    return first == build;
}

/* A build may have waited for hours, so it takes the policy that its key has now. */
static int begin_turn(struct queued_build *build, struct error *err)
{
    HOLD(&mutex);
    struct tenant *now = tenants_find(build->job.tenant->id);

    if (!now)
        return fail(err, ERROR_UNAUTHORIZED, "the key was revoked");
    tenant_release(&build->job.tenant);
    build->job.tenant = now;
    build->deadline = clock_now() + template_limits(now->policy).timeout;
    return template_check_grant(now->policy, err);
}

/* Returns the lock that template_take_turn() gives. */
static int await_turn(struct queued_build *build, struct error *err)
{
    struct build_job *job = &build->job;

    for (bool has_said = false;; has_said = true) {
        const bool is_first = is_first_of_key(build);
        SCOPED_FD int turn = is_first ? template_take_turn(job->tenant, err) : -1;

        if (turn >= 0)
            return begin_turn(build, err) < 0 ? -1 : fd_take(&turn);
        if (is_first && err->code != ERROR_BUSY)
            return -1;
        if (!has_said)
            build_log_say(&job->log, "info", "Waiting for this key's earlier builds");
        if (fd_wait(job->cancel, POLLIN, clock_now() + TURN_RETRY_DELAY) == 0)
            return fail(err, ERROR_INTERRUPTED, "the build was cancelled");
    }
}

/* A build that has been cancelled, or whose template has gone, changes nothing. A reason's last
 * output is for the client only: the audit log has output only if the policy says so. */
static int record_outcome(struct queued_build *queued, const char *failure, struct error *err)
{
    static const char *const found_by_job[] = {"base", "start", "ready", "digest"};
    struct build_job *job = &queued->job;
    SCOPED_TEMPLATE_STORE struct template_store store = TEMPLATE_STORE_NONE;

    if (template_store_open(&store, job->tenant, true, err) < 0)
        return -1;
    SCOPED_JSON json_object *template =
        template_find(&store, json_get_text(job->template, "id"), err);
    json_object *build = template ? record_find_build(template, queued->id, err) : NULL;
    if (!build || !record_has_status(build, BUILD_STATUS_BUILDING))
        return build || err->code == ERROR_NOT_FOUND ? 0 : -1;
    for (size_t i = 0; !failure && i < ARRAY_LEN(found_by_job); i++)
        json_set_text(build, found_by_job[i], json_get_text(job->build, found_by_job[i]));
    json_object *reason =
        failure ? record_new_reason(failure, *job->log.step ? job->log.step : NULL) : NULL;
    json_object *details = reason ? json_copy(reason) : json_new_object();
    json_set_text(details, "image_digest", json_get_text(build, "digest"));
    if (reason)
        json_set(reason, "logEntries", json_copy(job->log.tail));
    record_finish(template, build, reason);
    if (template_audit(job->tenant, job->peer, json_get_text(build, "status"), template, queued->id,
                       details, err) < 0)
        return -1;
    return template_save(&store, template, err);
}

/* If the outcome cannot be recorded, the build is later found to have been abandoned. */
static void *build_main(void *argument)
{
    static const struct metric ended = {"mayfly_template_builds_total",
                                        "Builds of E2B templates that have ended, by status."};
    SCOPED(destroy) struct queued_build *build = argument;
    struct build_job *job = &build->job;
    struct error failure;
    struct error err;

    share_pay_for_audit(account_of(job->tenant), true);
    SCOPED_FD int turn = await_turn(build, &failure);
    const bool has_failed = turn < 0 || build_job_run(job, &failure) < 0;
    const char *message = end_reason_of(build) ?: has_failed ? failure.message : NULL;
    share_pay_for_audit(account_of(job->tenant), false);
    if (message)
        build_log_say(&job->log, "error", "Build failed: %s", message);
    else
        build_log_say(&job->log, "info", "Build finished");
    metrics_count_for(&ended, job->tenant, message ? "status=\"error\"" : "status=\"ready\"");
    if (record_outcome(build, message, &err) < 0)
        log_failure("template_build_failed", &err);
    build_log_close(&job->log);
    if (turn >= 0)
        template_collect_images(job->tenant);
    return NULL;
}

static struct queued_build *new_build(const struct http_call *call, json_object *template,
                                      json_object *build, json_object *order)
{
    struct queued_build *queued = memory_new(1, sizeof(*queued));

    queued->job = (struct build_job){tenant_hold(call->tenant), text_copy(exchange_peer(call->x)),
                                     json_new_object(),         json_copy(build),
                                     json_copy(order),          BUILD_LOG_NONE,
                                     eventfd(0, EFD_CLOEXEC)};
    json_set_text(queued->job.template, "id", json_get_text(template, "id"));
    json_set_text(queued->job.template, "name", json_get_text(template, "name"));
    snprintf(queued->id, sizeof(queued->id), "%s", json_get_text(build, "id"));
    queued->held = exchange_take_held(call->x);
    queued->deadline = NO_DEADLINE;
    return queued;
}

int queue_start(const struct http_call *call, const struct template_store *store,
                json_object *template, json_object *build, json_object *order, struct error *err)
{
    SCOPED(destroy) struct queued_build *queued = new_build(call, template, build, order);

    if (queued->job.cancel < 0)
        return fail_errno(err, "cannot start the build");
    if (enqueue(queued, err) < 0 ||
        build_log_open(&queued->job.log, call->tenant, queued->id, err) < 0)
        return -1;
    record_set_status(build, BUILD_STATUS_BUILDING);
    json_object *details = json_new_object();
    json_set_path(details, "from", template_base_name(order), "");
    json_set_flag(details, "own_credentials", member_find(order, "fromImageRegistry") != NULL);
    json_set_int(details, "steps", (int64_t)json_length(json_get(order, "steps", json_type_array)));
    if (template_audit(call->tenant, queued->job.peer, "start", template, queued->id, details,
                       err) < 0 ||
        template_save(store, template, err) < 0 || thread_start(build_main, queued, err) < 0)
        return -1;
    queued = NULL;
    return 0;
}

/* A build that another server runs goes on to its end, and is then thrown away. */
int queue_cancel(const struct http_call *call, json_object *template, json_object *build,
                 const char *why, struct error *err)
{
    const char *id = json_get_text(build, "id");

    if (!record_has_status(build, BUILD_STATUS_WAITING) &&
        !record_has_status(build, BUILD_STATUS_BUILDING))
        return 0;
    if (template_audit(call->tenant, exchange_peer(call->x), "cancelled", template, id,
                       record_new_reason(why, NULL), err) < 0)
        return -1;
    record_finish(template, build, record_new_reason(why, NULL));
    HOLD(&mutex);
    for (struct queued_build *each = builds; each; each = each->next) {
        if (!strcmp(each->id, id))
            interrupt(each, why);
    }
    return 0;
}

void queue_collect(const struct tenant *tenant)
{
    struct error ignored;
    SCOPED_FD int turn = template_take_turn(tenant, &ignored);

    if (turn >= 0)
        template_collect_images(tenant);
}

void queue_tick(void)
{
    struct error ignored;
    HOLD(&mutex);

    for (struct queued_build *each = builds; each; each = each->next) {
        SCOPED_TENANT struct tenant *now = tenants_find(each->job.tenant->id);

        if (!now || template_check_grant(now->policy, &ignored) < 0)
            interrupt(each, "the key was revoked, or may no longer build templates");
        if (clock_now() > each->deadline)
            interrupt(each, "the build took longer than the policy's sessions.templates.timeout");
    }
}

size_t queue_busy(void)
{
    HOLD(&mutex);

    return is_stopped && builds;
}

void queue_stop(void)
{
    HOLD(&mutex);

    is_stopped = true;
    for (struct queued_build *each = builds; each; each = each->next)
        interrupt(each, "the server stopped during the build");
}
