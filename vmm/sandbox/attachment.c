/* The client's end of a connection that carries a command's output. client.h declares it. */
#include <errno.h>
#include <inttypes.h>
#include <poll.h>
#include <stdio.h>

#include "vmm/sandbox/client.h"

/* Less credit than this is not worth a frame. */
#define CREDIT_MIN (STREAM_WINDOW / 4)

int attachment_open(struct attachment *attachment, const struct sandbox_client *client,
                    const char *op, json_object *request, struct error *err)
{
    *attachment = ATTACHMENT_NONE;
    if (client_dial(client, &attachment->link, op, request, err) < 0)
        return -1;
    attachment->answer = control_answer(&attachment->link, err);
    return attachment->answer ? 0 : -1;
}

void attachment_close(struct attachment *attachment)
{
    link_close(&attachment->link);
    json_release(&attachment->answer);
    json_release(&attachment->exit);
}

static int describe_gap(struct attachment *attachment, struct frame *frame, struct error *err)
{
    uint64_t size;

    if (frame_copy(frame, &size, sizeof(size), err) < 0)
        return control_fail_link(err);
    char amount[32] = "some";
    if (size > 0)
        snprintf(amount, sizeof(amount), "%" PRIu64, size);
    frame->data = attachment->gap;
    frame->size = (size_t)snprintf(attachment->gap, sizeof(attachment->gap),
                                   "\n[mayfly: %s bytes of output were dropped]\n", amount);
    return ATTACHMENT_GAP;
}

int attachment_take(struct attachment *attachment, struct frame *frame, struct error *err)
{
    const int found = control_next(&attachment->link, frame, err);

    if (found <= 0)
        return found;
    switch (frame->type) {
    case FRAME_STDOUT:
    case FRAME_STDERR:
        attachment->owed[frame->type - FRAME_STDOUT] += frame->size;
        return frame->type == FRAME_STDOUT ? ATTACHMENT_STDOUT : ATTACHMENT_STDERR;
    case FRAME_HOLE:
        return describe_gap(attachment, frame, err);
    case FRAME_EXITED:
        json_release(&attachment->exit);
        attachment->exit = frame_json(frame, err);
        return attachment->exit ? ATTACHMENT_ENDED : control_fail_link(err);
    case FRAME_END:
        return ATTACHMENT_ENDED;
    default:
        (void)fail_protocol(err, "a frame is out of place");
        return control_fail_link(err);
    }
}

void attachment_give_credit(struct attachment *attachment, size_t output, size_t waiting)
{
    size_t *owed = &attachment->owed[output];
    const struct credit credit = {FRAME_STDOUT + (uint32_t)output,
                                  (uint32_t)(*owed - MIN(waiting, *owed))};

    if (credit.bytes < CREDIT_MIN)
        return;
    *owed -= credit.bytes;
    link_put(&attachment->link, FRAME_CREDIT, 0, &credit, sizeof(credit));
}

int attachment_next(struct attachment *attachment, struct frame *frame, int64_t deadline,
                    struct error *err)
{
    struct link *link = &attachment->link;
    int event;

    attachment_give_credit(attachment, 0, 0);
    attachment_give_credit(attachment, 1, 0);
    struct pollfd waits[] = {control_send_queued(link), {link->cancel, POLLIN, 0}};
    while ((event = attachment_take(attachment, frame, err)) == ATTACHMENT_IDLE) {
        const long ready =
            TEMP_FAILURE_RETRY(poll(waits, ARRAY_LEN(waits), clock_poll_timeout(deadline)));
        if (ready <= 0)
            return ready < 0 ? fail_errno(err, "cannot wait for the command") : ATTACHMENT_IDLE;
        if (waits[1].revents)
            return fail_interrupted(err);
        if (link_read(link, err) < 0)
            return control_fail_link(err);
        waits[0] = control_send_queued(link);
    }
    return event;
}

void attachment_signal(struct attachment *attachment, int signal)
{
    const uint32_t number = (uint32_t)signal;

    link_put(&attachment->link, FRAME_SIGNAL, 0, &number, sizeof(number));
    control_send_queued(&attachment->link);
}
