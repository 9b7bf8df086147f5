/* The table of the control protocol's operations, and those that concern the whole sandbox. */
#include <string.h>

#include "vmm/base/fd.h"
#include "vmm/supervisor/command.h"
#include "vmm/supervisor/file_relay.h"

#define REASON_SIZE_MAX 32

static int start_info(struct supervisor *s, struct connection *c, struct error *err)
{
    json_object *info = json_new_object();

    (void)err;
    json_set(info, "samples", health_describe_samples(&s->health));
    return connection_finish(s, c, FRAME_DONE, info);
}

static int start_extend(struct supervisor *s, struct connection *c, struct error *err)
{
    int64_t timeout;

    if (!json_get_int(c->request, "timeout", 0, INT64_MAX, &timeout))
        return fail(err, ERROR_BAD_REQUEST, "\"timeout\" is missing");
    if (save_is_frozen(s))
        return save_fail_frozen(err);
    /* After a pause it would promise time to a sandbox that is no longer running. */
    if (s->save.phase != SAVE_IDLE)
        return OPERATION_LATER;
    if ((!json_get_flag(c->request, "only_later") || timeout > s->expires_at - clock_now()) &&
        supervisor_expire_in(s, timeout, err) < 0)
        return -1;
    return connection_finish(s, c, FRAME_DONE, NULL);
}

static int start_wait(struct supervisor *s, struct connection *c, struct error *err)
{
    (void)s;
    (void)err;
    c->awaits_end = true;
    return OPERATION_DONE;
}

/* The connection stays open, and is what keeps the session from going idle. */
static int start_hold(struct supervisor *s, struct connection *c, struct error *err)
{
    (void)s;
    return control_put(&c->link, FRAME_DONE, NULL, err) < 0 ? -1 : OPERATION_DONE;
}

static int start_kill(struct supervisor *s, struct connection *c, struct error *err)
{
    const char *reason = json_get_text(c->request, "reason");

    if (!reason || strlen(reason) > REASON_SIZE_MAX || !strcmp(reason, "paused"))
        return fail(err, ERROR_BAD_REQUEST, "\"reason\" is not a word for why it is killed");
    s->kill = json_object_get(c->request);
    control_error_read(spec_part(c->request, "error"), &s->failure);
    supervisor_end(s, reason);
    return start_wait(s, c, err);
}

/* The monitor gets the client's own socket, so a copy's bytes take no extra hop. */
static int start_connect(struct supervisor *s, struct connection *c, struct error *err)
{
    if (!s->guest.confirmed)
        return OPERATION_LATER;
    if ((s->detached && file_call_admit(s, c->request, err) < 0) ||
        control_put(&c->link, FRAME_DONE, NULL, err) < 0 || link_write(&c->link, err) < 0 ||
        vm_connect_socket(s->vm, PROTOCOL_PORT, c->link.fd, err) < 0)
        return -1;
    fd_close(&c->link.fd);
    return OPERATION_DONE;
}

static const struct operation operations[] = {
    {"info", NEEDS_NOTHING, .start = start_info},
    {"wait", NEEDS_NOTHING, .start = start_wait},
    {"kill", NEEDS_NOTHING, .start = start_kill},
    {"extend", NEEDS_SESSION, .start = start_extend},
    {"allow", NEEDS_SESSION, egress_start_allow, .advance = egress_advance_allow},
    {"pause", NEEDS_SESSION, save_start_pause, .release = save_release},
    {"snapshot", NEEDS_SESSION, save_start_snapshot, .release = save_release},
    {"resume", NEEDS_SESSION, .start = save_start_resume},
    {"hold", NEEDS_GUEST, .start = start_hold},
    {"connect", NEEDS_GUEST, .start = start_connect},
    {"port", NEEDS_GUEST, .start = ports_start_connect},

    {"exec", NEEDS_GUEST, command_start_exec, attached_take, attached_advance, attached_release},
    {"attach", NEEDS_GUEST, command_start_attach, attached_take, attached_advance,
     attached_release},
    {"input", NEEDS_GUEST, command_start_input, command_take_input,
     .advance = command_advance_input},
    {"signal", NEEDS_GUEST, .start = command_start_signal},
    {"resize", NEEDS_GUEST, .start = command_start_resize},
    {"commands", NEEDS_SESSION, .start = command_start_list},
    {"logs", NEEDS_SESSION, output_log_start, output_log_take, .advance = output_log_advance},

    {"file", NEEDS_GUEST, file_relay_start, file_relay_take, file_relay_advance,
     file_relay_release},

    {"cell", NEEDS_GUEST, interpreter_start_cell, interpreter_take, attached_advance,
     interpreter_release},
    {"contexts", NEEDS_SESSION, .start = interpreter_start_list},
    {"reset", NEEDS_GUEST, .start = interpreter_start_reset},
};

const struct operation *operation_find(const char *name)
{
    for (size_t i = 0; i < ARRAY_LEN(operations); i++) {
        if (!strcmp(name, operations[i].name))
            return &operations[i];
    }
    return NULL;
}
