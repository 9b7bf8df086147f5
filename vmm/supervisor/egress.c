#include "vmm/supervisor/egress.h"

#include <errno.h>
#include <string.h>
#include <unistd.h>

#include "vmm/base/calendar.h"
#include "vmm/base/fd.h"
#include "vmm/egress/egress_audit.h"
#include "vmm/egress/guest_view.h"
#include "vmm/egress/messages.h"
#include "vmm/protocol/relay.h"
#include "vmm/supervisor/command.h"

/* How long the broker has to report its last events after it is told to stop. */
#define STOP_GRACE SECOND

int egress_start(struct supervisor *s, json_object *plan, int environment, struct error *err)
{
    struct egress *egress = &s->egress;

    egress->broker = broker_start(json_copy(plan), environment, s->lifeline.fd, err);
    if (!egress->broker)
        return -1;
    egress->variables = guest_view_variables(plan);
    egress->denials = json_new_array();
    return 0;
}

static int add_connection(struct supervisor *s, struct error *err)
{
    const int connection = vm_connect(s->vm, RELAY_VSOCK_PORT, err);

    return connection < 0
               ? -1
               : broker_add_connection(s->egress.broker, connection, s->egress.sandbox_end, err);
}

int egress_connect(struct supervisor *s, struct error *err)
{
    struct egress *egress = &s->egress;
    struct frame answer;

    if (!egress->broker)
        return 0;
    SCOPED_JSON json_object *request = guest_view_ports(egress->broker->plan);
    json_set_text(request, "bundle", egress->broker->bundle.data);
    buffer_free(&egress->broker->bundle);
    egress->sandbox_end = time_after(calendar_now(), spec_span(s->spec, "timeout"));
    if (guest_dial(&s->guest, &egress->relay, FRAME_EGRESS, request, err) < 0)
        return -1;
    egress->relay.cancel = s->lifeline.fd;
    if (link_receive(&egress->relay, &answer, err) < 0)
        return -1;
    if (answer.type != FRAME_DONE)
        return fail_frame(&answer, err);
    fifo_free(&egress->relay.out);
    for (size_t i = 0; i < RELAY_SPARE_CONNECTIONS + MIN(fifo_size(&egress->relay.in), 1); i++) {
        if (add_connection(s, err) < 0)
            return -1;
    }
    return 0;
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

static int serve(struct supervisor *s, struct error *err)
{
    struct egress *egress = &s->egress;
    char byte;

    if (egress->broker_ready) {
        const int found = record_event(s, err);
        if (found <= 0)
            return found < 0 ? -1 : fail(err, ERROR_HOST_ERROR, BROKER_PROGRAM " ended abnormally");
    } else if (egress->gateway_ready) {
        return fail(err, ERROR_HOST_ERROR, GATEWAY_PROGRAM " ended abnormally");
    }
    if (!egress->relay_ready)
        return 0;
    const ssize_t count = read(egress->relay.fd, &byte, 1);
    if (count == 1)
        return add_connection(s, err);
    if (count == 0 || errno != EAGAIN)
        link_close(&egress->relay);
    return 0;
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
    /* A monitor that is saving takes no new connection. */
    supervisor_watch(s, s->save.phase == SAVE_IDLE ? egress->relay.fd : -1, POLLIN,
                     &egress->relay_ready);
}
