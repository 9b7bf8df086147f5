#include "vmm/engine/guest.h"

#include <string.h>
#include <sys/random.h>

/* A transfer's initial timeout. The link extends it as data moves. */
#define TRANSFER_TIMEOUT (30 * SECOND)
#define DETACH_TIME (120 * SECOND)

static int connect_link(struct guest *guest, struct link *link, int cancel, struct error *err)
{
    *link = LINK_OVER(vm_connect(guest->vm, PROTOCOL_PORT, err), FRAME_DATA_MAX);
    link->cancel = cancel;
    link->timeout_left = TRANSFER_TIMEOUT;
    return link->fd < 0 ? -1 : 0;
}

static int expect(struct link *link, uint32_t type, struct frame *frame, struct error *err)
{
    if (link_receive(link, frame, err) < 0)
        return -1;
    return frame->type == type ? 0 : fail_frame(frame, err);
}

static int open_control(struct guest *guest, struct vm *vm, int cancel, struct error *err)
{
    *guest = (struct guest){.vm = vm, .builds = guest->builds};
    if (connect_link(guest, &guest->control, cancel, err) < 0)
        return -1;
    guest->control.timeout_left = vm_boot_deadline(vm) - clock_now();
    return 0;
}

int guest_open(struct guest *guest, struct vm *vm, int cancel, struct error *err)
{
    struct link *control = &guest->control;
    struct hello hello = {.version = PROTOCOL_VERSION};

    if (control->fd >= 0) {
        control->cancel = cancel;
        control->timeout_left = TRANSFER_TIMEOUT;
    } else if (open_control(guest, vm, cancel, err) < 0) {
        return -1;
    } else if (!strcmp(vm_start_kind(vm), "cold")) {
        /* Wait for the boot first, or the time sent below would be stale on arrival. */
        struct frame pong;
        link_put(control, FRAME_PING, 0, NULL, 0);
        if (expect(control, FRAME_PONG, &pong, err) < 0)
            return -1;
    }
    if (getrandom(hello.entropy, sizeof(hello.entropy), 0) != sizeof(hello.entropy))
        return fail_errno(err, "cannot get entropy for the guest");
    hello.time = clock_read(CLOCK_REALTIME);
    link_put(control, FRAME_HELLO, guest->builds ? HELLO_BUILDS : 0, &hello, sizeof(hello));
    return 0;
}

void guest_close(struct guest *guest)
{
    link_close(&guest->control);
}

int guest_confirm(struct guest *guest, struct error *err)
{
    struct frame answer;
    uint32_t version;

    if (guest->confirmed)
        return 0;
    if (expect(&guest->control, FRAME_WELCOME, &answer, err) < 0 ||
        frame_copy(&answer, &version, sizeof(version), err) < 0)
        return -1;
    if (version != PROTOCOL_VERSION)
        return fail_protocol(err, "it speaks another version");
    guest->confirmed = true;
    return 0;
}

int guest_dial(struct guest *guest, struct link *link, uint32_t type, json_object *request,
               struct error *err)
{
    if (guest_confirm(guest, err) < 0 || connect_link(guest, link, guest->control.cancel, err) < 0)
        return -1;
    return link_put_request(link, type, 0, request, err);
}

int guest_detach(struct guest *guest,
                 int (*take)(void *context, const struct frame *frame, struct error *err),
                 void *context, struct error *err)
{
    struct link *control = &guest->control;
    struct frame frame;

    control->deadline = clock_now() + DETACH_TIME;
    link_put(control, FRAME_DETACH, 0, NULL, 0);
    while (link_receive(control, &frame, err) == 0) {
        if (frame.type == FRAME_DETACH)
            return 0;
        if (take && take(context, &frame, err) < 0)
            return -1;
    }
    return -1;
}

bool guest_is_lost(const struct error *err)
{
    return err->code == ERROR_GUEST_LOST || err->code == ERROR_GUEST_UNRESPONSIVE;
}

void guest_explain(struct guest *guest, struct error *err)
{
    struct error reason;

    if (guest->vm && guest_is_lost(err) &&
        vm_explain_stop(guest->vm, !guest->command_started, &reason))
        *err = reason;
}
