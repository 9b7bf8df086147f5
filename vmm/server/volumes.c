#include "vmm/server/volumes.h"

#include <errno.h>
#include <poll.h>
#include <string.h>
#include <sys/eventfd.h>
#include <sys/socket.h>
#include <unistd.h>

#include "vmm/base/fd.h"
#include "vmm/base/memory.h"
#include "vmm/base/random.h"
#include "vmm/base/thread.h"
#include "vmm/sandbox/client.h"
#include "vmm/server/node.h"
#include "vmm/server/sandboxes.h"
#include "vmm/server/usage.h"

#define PIECE_SIZE (256 * KIB)
#define CLIENT_CHECK_INTERVAL (100 * MILLISECOND)
#define GRANT_CHECK_MS 500
/* An archive has a header for each file, and may hold sparse files in full. */
#define ARCHIVE_SIZE_FACTOR 4

/* A call's place in the queue for a volume. */
struct turn {
    const struct volume *volume;
    bool writes;
    struct turn *next;
};

static pthread_mutex_t turns_mutex = PTHREAD_MUTEX_INITIALIZER;
static pthread_cond_t turns_changed = PTHREAD_COND_INITIALIZER;
static struct turn *turns; /* newest first */

static bool must_wait(const struct turn *turn)
{
    for (const struct turn *earlier = turn->next; earlier; earlier = earlier->next) {
        if ((turn->writes || earlier->writes) && !strcmp(turn->volume->id, earlier->volume->id))
            return true;
    }
    return false;
}

/* turn_end() must follow, even if this fails. */
static int turn_await(struct turn *turn, const struct http_call *call, struct error *err)
{
    HOLD(&turns_mutex);

    turn->next = turns;
    turns = turn;
    while (volumes_check_grant(call, turn->volume, turn->writes, err) == 0) {
        if (!must_wait(turn))
            return 0;
        if (fd_wait(exchange_gone(call->x), POLLIN, clock_now()) == 0)
            return fail(err, ERROR_CLIENT_GONE, "the client left while the volume was busy");
        condition_wait(&turns_changed, &turns_mutex, clock_now() + CLIENT_CHECK_INTERVAL);
    }
    return -1;
}

static void turn_end(struct turn *turn)
{
    HOLD(&turns_mutex);

    for (struct turn **link = &turns; *link; link = &(*link)->next) {
        if (*link == turn) {
            *link = turn->next;
            break;
        }
    }
    pthread_cond_broadcast(&turns_changed);
}

static struct sandbox_request caller_of(const struct http_call *call)
{
    struct sandbox_request caller = front_request(call->tenant);

    caller.peer = exchange_peer(call->x);
    return caller;
}

int volumes_create(const struct http_call *call, const char *name, uint64_t size,
                   struct volume *volume, struct error *err)
{
    const struct sandbox_request caller = caller_of(call);
    char id[SANDBOX_ID_SIZE];

    random_hex(id, 2 * SANDBOX_ID_BYTES);
    node_tag(id);
    if (usage_check_disk(call->tenant, err) < 0 || volume_create(&caller, id, name, size, err) < 0)
        return -1;
    return volume_open(volume, tenant_volume_owner(call->tenant), name, err);
}

int volumes_check_grant(const struct http_call *call, const struct volume *volume, bool writes,
                        struct error *err)
{
    SCOPED_TENANT struct tenant *now = tenants_find(call->tenant->id);

    if (!now || strcmp(now->volume_owner, call->tenant->volume_owner) != 0)
        return fail(err, ERROR_UNAUTHORIZED, "the key has been revoked, or has expired");
    return volume_decide(now->policy, volume->name, writes, err);
}

/* An admin needs no grant, so its policy only says where the log is. No share refuses a DELETE, but
 * one that fails can be repeated, and is recorded each time. */
int volumes_remove(const struct http_call *call, const char *owner, const char *name,
                   struct error *err)
{
    struct sandbox_request caller = caller_of(call);
    struct audit_settings audit = {caller.audit_file, .key_file = caller.audit_key_file};

    if (share_take(account_of(call->tenant), RESOURCE_AUDIT, 0, err) < 0)
        return -1;
    if (owner) {
        policy_complete_audit(TAKE(caller.policy), &audit);
        caller.audit_file = audit.path;
        caller.audit_key_file = audit.key_file;
        caller.volume_owner = owner;
    }
    return volume_remove(&caller, name, err);
}

struct helper {
    struct tenant *tenant;
    bool writes;
    struct sandbox_request request;
    struct volume_helper storage;
    struct supervisor_handle supervisor;
    struct reservation *reservation;
    struct sandbox_result result;
    struct sandbox *sandbox;
    int stream; /* the helper's end of an archive's way, or -1 */
};

static void helper_init(struct helper *helper, const struct http_call *call,
                        const struct volume *volume, enum volume_job job)
{
    *helper = (struct helper){call->tenant, volume_job_writes(job), caller_of(call),
                              .supervisor = SUPERVISOR_NONE, .stream = -1};
    volume_helper_prepare(&helper->storage, &helper->request, volume, job);
    sandbox_result_init(&helper->result);
    node_tag(helper->result.id);
}

/* Returns whether the helper has reached `goal`. */
static bool helper_advance(struct helper *helper, enum sandbox_stage goal)
{
    enum sandbox_stage stage;
    struct error err;

    if (!helper->sandbox)
        helper->sandbox = sandbox_new(&helper->request, &helper->supervisor, &helper->result);
    do {
        stage = sandbox_advance(helper->sandbox);
        if (stage == SANDBOX_ADMITTED)
            helper->reservation = (helper->writes ? capacity_enter : capacity_enter_to_read)(
                helper->tenant, front_request_memory(&helper->request), &err);
        if (stage == SANDBOX_ADMITTED && helper->reservation)
            front_provide_vm(helper->sandbox, helper->reservation, helper->request.cancel,
                             &helper->supervisor);
        else if (stage == SANDBOX_ADMITTED)
            sandbox_refuse(helper->sandbox, &err);
        else if (helper->reservation)
            capacity_end_turn(helper->reservation);
    } while (stage < goal);
    return stage == goal;
}

static int helper_finish(struct helper *helper, struct error *err)
{
    helper_advance(helper, SANDBOX_DONE);
    sandbox_free(&helper->sandbox);
    usage_end(helper->result.id, helper->result.totals);
    capacity_leave(&helper->reservation);
    const int status = volume_helper_check(&helper->result, err);
    sandbox_result_free(&helper->result);
    return status;
}

static int call_agent(const struct http_call *call, const struct sandbox_client *client,
                      json_object *request, volume_file_user *use, void *context, struct error *err)
{
    SCOPED_LINK struct link agent = {.fd = -1};

    if (client_connect_copy(client, "volume", json_get_text(request, "path"), &agent, err) < 0 ||
        link_put_request(&agent, FRAME_VOLUME_FILE, 0, request, err) < 0)
        return -1;
    /* The call may have to sync all that the session has written. */
    agent.timeout_left = GUEST_ANSWER_TIMEOUT;
    return use(call, &agent, context, err);
}

/* Wakes the session if it is idle, and keeps it awake during the call. */
static int call_writer(const struct http_call *call, const char *id, json_object *request,
                       volume_file_user *use, void *context, struct error *err)
{
    SCOPED_SESSION struct session session = SESSION_NONE;

    if (sandboxes_open(&session, call->tenant, id, err) < 0 ||
        sandboxes_wake(call, &session, err) < 0)
        return -1;
    return call_agent(call, &CLIENT_OF(&session.entry, exchange_gone(call->x)), request, use,
                      context, err);
}

int volumes_call(const struct http_call *call, const struct volume *volume, json_object *request,
                 bool writes, volume_file_user *use, void *context, struct error *err)
{
    const struct sandbox_request caller = caller_of(call);
    const int gone = exchange_gone(call->x);
    SCOPED_ENTRY struct sandbox_entry writer = SANDBOX_ENTRY_NONE;
    SCOPED(turn_end) struct turn turn = {volume, .writes = writes};
    struct helper helper;
    struct error ignored;

    json_set_text(request, "volume", volume->id);
    if (volume_admit(&caller, volume, json_get_text(request, "call"),
                     json_get_text(request, "path"), writes, err) < 0)
        return -1;
    if (volume_find_writer(volume, &writer))
        return call_writer(call, writer.id, request, use, context, err);
    if (turn_await(&turn, call, err) < 0)
        return -1;
    helper_init(&helper, call, volume, writes ? VOLUME_WRITE : VOLUME_READ);
    helper.request.cancel = gone;
    if (!helper_advance(&helper, SANDBOX_STARTED))
        return helper_finish(&helper, err);
    const struct sandbox_client client = {-1, helper.supervisor.launcher, .cancel = gone};
    const int status = call_agent(call, &client, request, use, context, err);
    return helper_finish(&helper, status < 0 ? &ignored : err) < 0 ? -1 : status;
}

static void *helper_main(void *argument)
{
    struct helper *helper = argument;

    share_pay_for_audit(account_of(helper->tenant), true);
    helper_advance(helper, SANDBOX_DONE);
    shutdown(helper->stream, SHUT_RDWR);
    return NULL;
}

/* Waits until the helper can give or take more of an archive, for as long as that is granted. */
static int await_stream(const struct http_call *call, const struct turn *turn, int stream,
                        struct error *err)
{
    struct pollfd waits[] = {{stream, turn->writes ? POLLOUT : POLLIN, 0},
                             {exchange_gone(call->x), POLLIN, 0}};

    do {
        if (TEMP_FAILURE_RETRY(poll(waits, ARRAY_LEN(waits), GRANT_CHECK_MS)) < 0 ||
            waits[1].revents)
            return fail(err, ERROR_CLIENT_GONE, "the client has gone");
        if (volumes_check_grant(call, turn->volume, turn->writes, err) < 0)
            return -1;
    } while (!waits[0].revents);
    return 0;
}

/* These two succeed if the helper stops early, since its result then says why. */

static int send_archive(const struct http_call *call, const struct turn *turn, int stream,
                        char *piece, struct error *err)
{
    while (await_stream(call, turn, stream, err) == 0) {
        const ssize_t size = read(stream, piece, PIECE_SIZE);

        if (size <= 0)
            return 0;
        if (!exchange_status(call->x)) {
            exchange_set_header(call->x, "Content-Disposition", "attachment");
            exchange_stream(call->x, 200, "application/x-tar", EXCHANGE_SIZE_UNKNOWN);
        }
        if (exchange_write(call->x, piece, (size_t)size, err) < 0)
            break;
    }
    return -1;
}

static int receive_archive(const struct http_call *call, const struct turn *turn, int stream,
                           char *piece, struct error *err)
{
    ssize_t size;

    while ((size = exchange_read(call->x, piece, PIECE_SIZE, err)) > 0) {
        for (ssize_t done = 0, sent; done < size; done += sent) {
            if (await_stream(call, turn, stream, err) < 0)
                return -1;
            sent = send(stream, piece + done, (size_t)(size - done), MSG_DONTWAIT | MSG_NOSIGNAL);
            if (sent < 0)
                return 0;
        }
    }
    if (size < 0 || volumes_check_grant(call, turn->volume, true, err) < 0)
        return -1;
    return shutdown(stream, SHUT_WR);
}

/* After a failure here the helper is cancelled, so that it never takes part of an archive for the
 * whole. */
int volumes_transfer(const struct http_call *call, const struct volume *volume, enum volume_job job,
                     struct error *err)
{
    const struct sandbox_request caller = caller_of(call);
    const bool imports = volume_job_writes(job);
    SCOPED(turn_end) struct turn turn = {volume, .writes = imports};
    SCOPED_FD int cancel = eventfd(0, EFD_CLOEXEC);
    SCOPED_MESSAGE_FDS struct message_fds ends = {0};
    struct helper helper;
    struct error ignored;
    pthread_t thread;

    if (volume_admit(&caller, volume, imports ? "import" : "export", NULL, imports, err) < 0 ||
        turn_await(&turn, call, err) < 0)
        return -1;
    if (cancel < 0 || socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, ends.fds) < 0)
        return fail_errno(err, "cannot start a helper for the volume");
    ends.count = 2;
    helper_init(&helper, call, volume, job);
    helper.request.cancel = cancel;
    *(imports ? &helper.request.io.input : &helper.request.io.outputs[0]) = helper.stream =
        ends.fds[1];
    if (pthread_create(&thread, NULL, helper_main, &helper) != 0) {
        sandbox_result_free(&helper.result);
        return fail(err, ERROR_OVERLOADED, "the server cannot start another thread");
    }
    exchange_limit_body(call->x, imports ? ARCHIVE_SIZE_FACTOR * volume->size : 0);
    SCOPED_FREE char *piece = memory_new(PIECE_SIZE, 1);
    const int status =
        (imports ? receive_archive : send_archive)(call, &turn, ends.fds[0], piece, err);
    if (status < 0)
        eventfd_write(cancel, 1);
    pthread_join(thread, NULL);
    return helper_finish(&helper, status < 0 ? &ignored : err) < 0 ? -1 : status;
}
