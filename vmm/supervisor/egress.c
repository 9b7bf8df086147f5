#include "vmm/supervisor/egress.h"

#include <string.h>

#include "vmm/base/calendar.h"
#include "vmm/base/fd.h"
#include "vmm/egress/egress_audit.h"
#include "vmm/egress/guest_view.h"
#include "vmm/egress/messages.h"
#include "vmm/egress/plan.h"
#include "vmm/protocol/relay.h"
#include "vmm/supervisor/command.h"
#include "vmm/supervisor/egress_late.h"
#include "vmm/supervisor/variables.h"

/* How long the broker has to report its last events after it is told to stop. */
#define STOP_GRACE SECOND
/* How long the gateway and the broker have to apply a new grant. Both do so at once. */
#define CHANGE_TIMEOUT (30 * SECOND)

static bool runs_commands(json_object *plan)
{
    json_object_object_foreach (spec_part(spec_part(plan, "private"), "sources"), name, source) {
        (void)name;
        if (json_length(json_get(source, "from_command", json_type_array)) > 0)
            return true;
    }
    return false;
}

/* A secret's command may need sudo, which no child of the recorder can use. */
bool egress_starts_late(json_object *plan)
{
    json_object *hosts = json_get(plan, "hosts", json_type_array);

    return hosts && json_length(hosts) == 0 && !runs_commands(plan);
}

int egress_start(struct supervisor *s, json_object *plan, int environment, int folder,
                 struct error *err)
{
    struct egress *egress = &s->egress;

    if (egress_starts_late(plan)) {
        egress->late_plan = plan;
        return 0;
    }
    egress->broker = broker_start(json_copy(plan), environment, folder, s->lifeline.fd, err);
    egress->denials = json_new_array();
    return egress->broker ? 0 : -1;
}

static void set_variables(struct supervisor *s)
{
    json_release(&s->egress.variables);
    s->egress.variables = s->egress.broker ? guest_view_variables(s->egress.broker->plan) : NULL;
    SCOPED_JSON json_object *base =
        variables_merge(json_get(s->opening, "image_env", json_type_array), s->egress.variables);
    json_release(&s->env);
    s->env = variables_merge(base, s->own_env);
}

static int add_connection(struct supervisor *s, struct error *err)
{
    const int connection = vm_connect(s->vm, RELAY_VSOCK_PORT, err);

    return connection < 0
               ? -1
               : broker_add_connection(s->egress.broker, connection, s->egress.sandbox_end, err);
}

/* Queues a FRAME_EGRESS. The first one starts the relay. */
static int update_relay(struct supervisor *s, struct error *err)
{
    struct egress *egress = &s->egress;
    SCOPED_JSON json_object *request = guest_view_routes(egress->broker->plan);

    egress->relay_is_stale = false;
    egress->relay_owes++;
    if (egress->relay.fd >= 0)
        return link_put_request(&egress->relay, FRAME_EGRESS, 0, request, err);
    egress->relay_owes = 1;
    egress->relay_has_started = false;
    json_set_text(request, "bundle", egress->broker->bundle.data ?: "");
    buffer_free(&egress->broker->bundle);
    return guest_dial(&s->guest, &egress->relay, FRAME_EGRESS, request, err);
}

static int take_relay_frame(struct supervisor *s, const struct frame *frame, struct error *err)
{
    struct egress *egress = &s->egress;

    if (frame->type == FRAME_CREDIT)
        return add_connection(s, err);
    if (egress->relay_owes == 0) {
        link_close(&egress->relay);
        return 0;
    }
    egress->relay_owes--;
    egress->relay_refusal.code = ERROR_NONE;
    if (frame->type != FRAME_DONE) {
        frame_reject(frame, &egress->relay_refusal);
        return 0;
    }
    if (fifo_size(&egress->relay.out) == 0)
        fifo_free(&egress->relay.out);
    for (size_t i = 0; !egress->relay_has_started && i < RELAY_SPARE_CONNECTIONS; i++) {
        if (add_connection(s, err) < 0)
            return -1;
    }
    egress->relay_has_started = true;
    return 0;
}

/* A VM or a disk that was saved while it had egress still trusts the CA that it had then. */
static int withdraw_old_trust(struct supervisor *s, struct error *err)
{
    SCOPED_JSON json_object *request = json_new_object();
    SCOPED_LINK struct link link = LINK_OVER(-1, 0);
    struct frame answer;

    if (guest_dial(&s->guest, &link, FRAME_EGRESS, request, err) < 0 ||
        link_receive(&link, &answer, err) < 0)
        return -1;
    return answer.type == FRAME_DONE ? 0 : fail_frame(&answer, err);
}

int egress_connect(struct supervisor *s, json_object *saved, struct error *err)
{
    struct egress *egress = &s->egress;
    struct frame answer;

    set_variables(s);
    egress->sandbox_end = time_after(calendar_now(), spec_span(s->spec, "timeout"));
    if (!egress->broker)
        return json_get_flag(saved, "had_egress") ? withdraw_old_trust(s, err) : 0;
    if (update_relay(s, err) < 0)
        return -1;
    egress->relay.cancel = s->lifeline.fd;
    if (link_receive(&egress->relay, &answer, err) < 0)
        return -1;
    return answer.type == FRAME_DONE ? take_relay_frame(s, &answer, err) : fail_frame(&answer, err);
}

static void note_denial(struct supervisor *s, json_object *details)
{
    const char *target = json_get_text(details, "target");
    const char *reason = json_get_text(details, "reason") ?: "";

    egress_audit_deny(s->egress.denials, target, reason);
    for (struct command *command = s->commands; command; command = command->next) {
        if (!command->finished)
            egress_audit_deny(command->denials, target, reason);
    }
}

/* Returns 1, or 0 once the broker has exited. */
static int record_event(struct supervisor *s, struct error *err)
{
    struct broker *broker = s->egress.broker;
    struct broker_report report;
    const int found = broker_receive(broker, &report, err);

    if (found <= 0)
        return found;
    if (!report.event) {
        s->egress.is_changing = false;
        return broker_check_limits(broker, err) < 0 ? -1 : 1;
    }
    if (report.is_denial)
        note_denial(s, report.details);
    metering_add_egress(s, &report);
    if (recorder_record(&s->recorder, report.event, report.details, err) < 0)
        return -1;
    return broker_check_limits(broker, err) < 0 ? -1 : 1;
}

static void note_failure(struct supervisor *s, const struct error *cause)
{
    json_object *details = json_new_object();
    struct error ignored;

    s->egress.failure = *cause;
    error_prefix(&s->egress.failure, "the sandbox's egress ended early");
    json_set_text(details, "error", error_code_name(cause->code));
    json_set_text(details, "message", cause->message);
    (void)!recorder_record(&s->recorder, "egress_ended", details, &ignored);
}

/* Records the events that the broker has sent, up to its exit. It is killed at the deadline, and
 * what it had sent can still be read then. Returns whether it had to be. */
static bool drain(struct supervisor *s, int64_t deadline, struct error *failure)
{
    const struct broker_child *proxy = &s->egress.broker->proxy;
    bool killed = false;
    struct error err;

    for (int found = 1; found != 0;) {
        if (!killed && (failure->code || clock_now() >= deadline ||
                        fd_wait(proxy->control, POLLIN, deadline) < 0)) {
            killed = true;
            child_kill(&proxy->process);
        }
        found = record_event(s, &err);
        if (found < 0 && !failure->code)
            *failure = err;
    }
    return killed;
}

/* `failure` has a code if egress has failed. Closing the relay's connection makes the guest refuse
 * every waiting and later client. */
static void end(struct supervisor *s, struct error *failure)
{
    struct broker *broker = s->egress.broker;
    const int64_t deadline = clock_now() + STOP_GRACE;

    broker_ask_to_stop(broker);
    if (!drain(s, deadline, failure) && !failure->code &&
        child_wait(&broker->proxy.process, deadline + STOP_GRACE) > 0)
        error_set(failure, ERROR_HOST_ERROR, BROKER_PROGRAM " ended abnormally");
    broker_free(&s->egress.broker);
    link_close(&s->egress.relay);
    if (failure->code)
        note_failure(s, failure);
}

void egress_stop(struct supervisor *s)
{
    if (s->egress.broker)
        end(s, &(struct error){0});
}

/* One frame in each round, so that the guest cannot keep the loop here. A relay that has gone or
 * broken the protocol only leaves the guest without egress. */
static int serve_relay(struct supervisor *s, struct error *err)
{
    struct egress *egress = &s->egress;
    struct link *relay = &egress->relay;
    struct frame frame;

    if (egress->relay_is_stale && update_relay(s, err) < 0)
        return -1;
    if (relay->fd < 0)
        return 0;
    int found = link_write(relay, err) < 0 ? -1 : link_next(relay, &frame, err);
    if (found == 0 && egress->relay_ready & ~POLLOUT)
        found = link_read(relay, err) < 0 ? -1 : link_next(relay, &frame, err);
    if (found < 0)
        link_close(relay);
    if (found <= 0)
        return 0;
    if (fifo_size(&relay->in) > 0)
        supervisor_wake_at(s, 0);
    return take_relay_frame(s, &frame, err);
}

static int serve(struct supervisor *s, struct error *err)
{
    struct egress *egress = &s->egress;

    if (egress->broker_ready) {
        const int found = record_event(s, err);
        if (found <= 0)
            return found < 0 ? -1 : fail(err, ERROR_HOST_ERROR, BROKER_PROGRAM " ended abnormally");
    } else if (egress->gateway_ready) {
        return fail(err, ERROR_HOST_ERROR, GATEWAY_PROGRAM " ended abnormally");
    }
    /* A monitor that is saving takes no new connection. */
    return s->save.phase == SAVE_IDLE ? serve_relay(s, err) : 0;
}

/* Returns once no connection can use what the new grant lacks. */
static int change_grant(struct supervisor *s, struct error *err)
{
    struct egress *egress = &s->egress;
    const int64_t deadline = clock_now() + CHANGE_TIMEOUT;
    SCOPED_JSON json_object *grant = broker_change_grant(egress->broker, deadline, err);

    if (!grant)
        return -1;
    for (egress->is_changing = true; egress->is_changing;) {
        const int found =
            clock_now() > deadline || fd_wait(egress->broker->proxy.control, POLLIN, deadline) < 0
                ? 0
                : record_event(s, err);
        if (found <= 0)
            return found < 0
                       ? -1
                       : fail(err, ERROR_HOST_ERROR, "the broker did not apply the new grant");
    }
    json_set(egress->broker->plan, "hosts",
             json_object_get(json_get(grant, "hosts", json_type_array)) ?: json_new_array());
    set_variables(s);
    /* A relay that the guest has ended stays ended. */
    egress->relay_is_stale = egress->relay.fd >= 0 || egress->broker->bundle.data;
    return 0;
}

int egress_start_allow(struct supervisor *s, struct connection *c, struct error *err)
{
    struct egress *egress = &s->egress;
    const bool opens = json_get_flag(c->request, "opens");

    if (s->save.phase != SAVE_IDLE && !save_is_frozen(s))
        return OPERATION_LATER;
    if (opens && egress->failure.code) {
        *err = egress->failure;
        return -1;
    }
    if (json_get_flag(c->request, "only_check"))
        return recorder_admit(s, err) < 0 ? -1 : connection_finish(s, c, FRAME_DONE, NULL);
    if (opens && egress->late_plan) {
        egress->broker = late_egress_request(&s->recorder, json_copy(egress->late_plan), err);
        if (!egress->broker)
            return -1;
        egress->late_plan = NULL;
        egress->denials = json_new_array();
    }
    if (egress->broker && change_grant(s, err) < 0) {
        end(s, err);
        return -1;
    }
    return OPERATION_DONE;
}

/* The host's part is done. The answer waits for the guest, so the next command has its routes. */
int egress_advance_allow(struct supervisor *s, struct connection *c, struct error *err)
{
    const struct egress *egress = &s->egress;
    const int64_t deadline = c->opened_at + GUEST_ANSWER_TIMEOUT;
    const bool waits =
        egress->broker && (egress->relay_is_stale || (egress->relay.fd >= 0 && egress->relay_owes));

    if (waits && !save_is_frozen(s) && clock_now() < deadline) {
        supervisor_wake_at(s, deadline);
        return 0;
    }
    /* The guest has no say in whether its network was closed. */
    if (!waits && egress->relay_refusal.code && egress->broker &&
        json_length(json_get(egress->broker->plan, "hosts", json_type_array)) > 0) {
        *err = egress->relay_refusal;
        return fail_within(err, "the grant has changed, but the guest cannot use all of it");
    }
    return connection_finish(s, c, FRAME_DONE, NULL);
}

void egress_advance(struct supervisor *s)
{
    struct error err;

    if (s->egress.broker && serve(s, &err) < 0)
        end(s, &err);
}

void egress_watch(struct supervisor *s)
{
    struct egress *egress = &s->egress;

    if (!egress->broker)
        return;
    supervisor_watch(s, egress->broker->proxy.control, POLLIN, &egress->broker_ready);
    supervisor_watch(s, egress->broker->gateway.process.pidfd, POLLIN, &egress->gateway_ready);
    supervisor_watch(s, s->save.phase == SAVE_IDLE ? egress->relay.fd : -1,
                     POLLIN | (fifo_size(&egress->relay.out) ? POLLOUT : 0), &egress->relay_ready);
    if (s->save.phase == SAVE_IDLE && egress->relay_is_stale)
        supervisor_wake_at(s, 0);
}
