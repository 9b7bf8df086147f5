#include <errno.h>
#include <poll.h>
#include <string.h>
#include <sys/eventfd.h>

#include "vmm/base/calendar.h"
#include "vmm/base/fd.h"
#include "vmm/base/json_list.h"
#include "vmm/sandbox/admission.h"
#include "vmm/supervisor/session_state.h"

#define EXPIRY_GRACE (300 * SECOND)

struct session *session_new(int64_t timeout, struct error *err)
{
    struct session *session = calloc(1, sizeof(*session));

    if (!session) {
        (void)fail_memory(err);
        return NULL;
    }
    pthread_mutex_init(&session->lock, NULL);
    pthread_cond_init(&session->changed, NULL);
    session->timeout = timeout;
    session->wake = eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK);
    session->over = eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK);
    if (session->wake < 0 || session->over < 0) {
        error_set_errno(err, "cannot make a session");
        session_free(&session);
    }
    return session;
}

void session_free(struct session **session)
{
    if (!*session)
        return;
    session_snapshot_release(&(*session)->origin);
    fd_close(&(*session)->wake);
    fd_close(&(*session)->over);
    pthread_cond_destroy(&(*session)->changed);
    pthread_mutex_destroy(&(*session)->lock);
    free(TAKE(*session));
}

int session_check_open(const struct session *session, struct error *err)
{
    return session->sandbox && !session->reason ? 0 : fail_ended(err);
}

int session_admit(struct session *session, struct error *err)
{
    return session_check_open(session, err) < 0 ? -1 : admit_more(session->sandbox, err);
}

bool session_wait(struct session *session, int64_t deadline)
{
    condition_wait(&session->changed, &session->lock, deadline);
    return clock_now() < deadline;
}

void session_set_user(const struct session *session, json_object *request, const char *user)
{
    user = user ? user : session->sandbox->command.user;
    json_set_text(request, "user", user ? user : SESSION_DEFAULT_USER);
    json_set_flag(request, "user_optional", !user);
}

json_object *session_variables(struct session *session, struct error *err)
{
    HOLD(&session->lock);

    return session_check_open(session, err) < 0
               ? NULL
               : json_new_text_array(session->sandbox->command.env);
}

void session_on_expiry(struct session *session, void (*hook)(void *context))
{
    session->on_expiry = hook;
}

int session_cancel_fd(const struct session *session)
{
    return session->over;
}

/* Does not take the lock, because a save holds it throughout. */
void session_close(struct session *session, const char *reason)
{
    const char *none = NULL;

    atomic_compare_exchange_strong(&session->reason, &none, reason);
    eventfd_write(session->over, 1);
}

static void expire_in(struct session *session, int64_t timeout)
{
    const int64_t now = clock_now();
    const int64_t left = MIN(timeout, session->latest_end - now);

    session->expires_at = now + left;
    session->facts.ends_at = calendar_now() + left;
}

int session_set_timeout(struct session *session, int64_t timeout, bool only_later,
                        struct error *err)
{
    HOLD(&session->lock);

    if (session_check_open(session, err) < 0)
        return -1;
    if (!only_later || timeout > session->expires_at - clock_now())
        expire_in(session, timeout);
    eventfd_write(session->wake, 1);
    return 0;
}

bool session_is_open(const struct session *session)
{
    return session->open && !session->reason;
}

struct session_facts session_facts(struct session *session)
{
    HOLD(&session->lock);

    return session->facts;
}

size_t session_samples(struct session *session, struct session_sample samples[SESSION_SAMPLES_MAX])
{
    HOLD(&session->lock);
    const size_t count = MIN(session->sample_count, SESSION_SAMPLES_MAX);

    for (size_t i = 0; i < count; i++)
        samples[i] = session->samples[(session->sample_count - count + i) % SESSION_SAMPLES_MAX];
    return count;
}

int session_record_code(struct session *session, uint32_t process, const char *code, size_t size,
                        struct error *err)
{
    HOLD(&session->lock);
    struct stream_digest digest;

    if (session_admit(session, err) < 0)
        return -1;
    json_object *details = json_new_object();
    stream_digest_begin(&digest, session->sandbox->audit.streams[0].keeps_text);
    stream_digest_add(&digest, code, size);
    json_set_int(details, "process", process);
    json_set(details, "code", stream_digest_end(&digest));
    return audit_context_write(&session->sandbox->audit, "code", details, err);
}

static int take_sample(struct session *session, const struct frame *frame, struct error *err)
{
    const struct vm_size *vm_size = &session->facts.vm_size;
    const int64_t now = clock_now();
    const int64_t cpu = vm_usage(session->sandbox->vm).cpu_time;
    const double busy =
        (double)(cpu - session->cpu_at_sample) / (double)MAX(now - session->sampled_at, 1);
    struct guest_usage claim;

    if (!session->asked_at)
        return fail_protocol(err, "a frame is out of place");
    if (frame_copy(frame, &claim, sizeof(claim), err) < 0)
        return -1;
    session->samples[session->sample_count++ % SESSION_SAMPLES_MAX] = (struct session_sample){
        .time = calendar_now(),
        .cpu_percent = MIN(MAX(100 * busy / vm_size->cpus, 0), 100),
        .usage = {MIN(claim.memory, vm_size->memory), MIN(claim.cache, vm_size->memory),
                  MIN(claim.disk, vm_size->disk)},
    };
    session->asked_at = 0;
    session->sampled_at = now;
    session->cpu_at_sample = cpu;
    session->sample_at = now + SESSION_SAMPLE_INTERVAL;
    return 0;
}

int session_take_frame(struct session *session, const struct frame *frame, struct error *err)
{
    return frame->type == FRAME_USAGE ? take_sample(session, frame, err)
                                      : session_processes_take(session, frame, err);
}

static int take_frames(struct session *session, struct error *err)
{
    struct frame frame;
    int found;

    while ((found = link_next(&session->sandbox->guest.control, &frame, err)) > 0) {
        if (session_take_frame(session, &frame, err) < 0)
            return -1;
    }
    return found;
}

/* A VM that has been saved reports no usage, so keep the highest values seen. */
void session_measure(struct session *session)
{
    const struct sandbox *sandbox = session->sandbox;
    const struct vm_usage now = sandbox->vm ? vm_usage(sandbox->vm) : (struct vm_usage){0};
    struct vm_usage *usage = &sandbox->result->usage;

    usage->cpu_time = MAX(usage->cpu_time, now.cpu_time - sandbox->cpu_before);
    usage->max_memory = MAX(usage->max_memory, now.max_memory);
}

/* Sampling is also the liveness check: a guest that does not reply in time has hung. */
static int request_sample_if_due(struct session *session, int64_t *wake, struct error *err)
{
    const int64_t now = clock_now();

    if (session->asked_at && now >= session->asked_at + SESSION_ANSWER_TIMEOUT)
        return fail_unresponsive(err);
    if (!session->asked_at && now >= session->sample_at) {
        session->asked_at = now;
        if (link_put(&session->sandbox->guest.control, FRAME_USAGE, 0, NULL, 0, err) < 0)
            return -1;
    }
    *wake = MIN(*wake, session->asked_at ? session->asked_at + SESSION_ANSWER_TIMEOUT
                                         : session->sample_at);
    return 0;
}

/* Closes the session at its timeout or CPU time limit. Returns when to check again. */
static int64_t enforce_limits(struct session *session)
{
    struct sandbox *sandbox = session->sandbox;
    const int64_t now = clock_now();

    if (now >= session->expires_at && session->on_expiry) {
        session->latest_end = session->expires_at = now + EXPIRY_GRACE;
        TAKE(session->on_expiry)(sandbox->request.context);
    }
    int64_t wake = session->expires_at;
    if (now >= session->expires_at) {
        sandbox->result->process.limit = LIMIT_TIMEOUT;
    } else if (sandbox->request.cpu_time) {
        int64_t left =
            sandbox->request.cpu_time - (vm_usage(sandbox->vm).cpu_time - sandbox->cpu_before);
        if (left <= 0)
            sandbox->result->process.limit = LIMIT_CPU_TIME;
        wake = MIN(wake, now + MAX(left / (sandbox->request.vm_size.cpus + 1), 10 * MILLISECOND));
    }
    if (sandbox->result->process.limit != LIMIT_NONE)
        session_close(session, now >= session->expires_at ? "expired" : "cpu_time");
    return wake;
}

static int step(struct session *session, struct error *err)
{
    struct link *link = &session->sandbox->guest.control;
    int64_t wake = enforce_limits(session);
    eventfd_t count;

    if (request_sample_if_due(session, &wake, err) < 0 ||
        session_processes_advance(session, &wake, err) < 0 || link_write(link, err) < 0)
        return -1;
    struct pollfd waits[] = {{link->fd, POLLIN | (fifo_size(&link->out) ? POLLOUT : 0), 0},
                             {session->wake, POLLIN, 0},
                             {session->over, POLLIN, 0}};
    pthread_cond_broadcast(&session->changed);
    pthread_mutex_unlock(&session->lock);
    int ready = poll(waits, ARRAY_LEN(waits), clock_poll_timeout(wake));
    int cause = errno;
    pthread_mutex_lock(&session->lock);
    errno = cause;
    if (ready < 0 && errno != EINTR)
        return fail_errno(err, "cannot wait for the guest");
    if (waits[1].revents)
        eventfd_read(session->wake, &count);
    if (!(waits[0].revents & ~POLLOUT))
        return 0;
    return link_read(link, err) < 0 ? -1 : take_frames(session, err);
}

/* The first sample is requested along with HELLO, so an open session always has one. */
static int open_session(struct session *session, struct sandbox *sandbox, struct error *err)
{
    struct frame frame;

    session->cpu_at_sample = sandbox->cpu_before = vm_usage(sandbox->vm).cpu_time;
    session->asked_at = session->sampled_at = clock_now();
    if (link_put(&sandbox->guest.control, FRAME_USAGE, 0, NULL, 0, err) < 0 ||
        guest_confirm(&sandbox->guest, err) < 0 ||
        link_receive(&sandbox->guest.control, &frame, err) < 0)
        return -1;
    if (frame.type != FRAME_USAGE)
        return fail_frame(&frame, err);

    HOLD(&session->lock);
    if (session->reason)
        return fail_interrupted(err);
    sandbox->guest.command_started = true;
    session->sandbox = sandbox;
    session->facts = (struct session_facts){calendar_now(), .vm_size = sandbox->request.vm_size};
    session->open = true;
    sandbox->result->process.started_at = clock_now();
    session->latest_end = sandbox->request.timeout == NO_DEADLINE
                              ? NO_DEADLINE
                              : sandbox->result->process.started_at + sandbox->request.timeout;
    expire_in(session, session->timeout);
    return take_sample(session, &frame, err) < 0 ? -1 : session_inherit(session, err);
}

/* `failure` is why the session failed, or NULL. Listeners get that error if it is the host's (such
 * as a full disk), which they could not guess. Otherwise they get ERROR_SESSION_ENDED. */
static int record_close(struct session *session, const struct error *failure, struct error *err)
{
    struct error why;

    (void)fail_ended(&why);
    if (failure && (failure->code == ERROR_DISK_FULL || failure->code == ERROR_HOST_ERROR))
        why = *failure;
    if (session_processes_end(session, &why, err) + session_files_end(session, err) < 0)
        return -1;
    json_object *details = json_new_object();
    json_set_text(details, "reason", session->reason);
    return audit_context_write(&session->sandbox->audit, "close", details, err);
}

int session_serve(struct sandbox *sandbox, struct error *err)
{
    struct session *session = sandbox->request.session;
    struct sandbox_result *result = sandbox->result;
    struct error ignored;
    int status = open_session(session, sandbox, err);

    if (status == 0 && sandbox->request.on_start)
        sandbox->request.on_start(sandbox->request.context);

    HOLD(&session->lock);
    while (status == 0 && !session->reason)
        status = session->save ? session_serve_save(session, err) : step(session, err);
    /* Being closed interrupts a save. */
    if (status < 0 && session->sandbox && session->reason && err->code == ERROR_INTERRUPTED)
        status = 0;
    session_close(session, "failed");
    if (session->sandbox) {
        session_measure(session);
        if (status < 0)
            guest_explain(&sandbox->guest, err);
        status |= record_close(session, status < 0 ? err : NULL, status < 0 ? &ignored : err);
    }
    session->sandbox = NULL;
    pthread_cond_broadcast(&session->changed);
    result->process.ended_at = clock_now();
    result->status = result->process.limit == LIMIT_NONE ? STATUS_CLOSED : STATUS_TIMED_OUT;
    return status;
}
