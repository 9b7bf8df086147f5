#include "vmm/sandbox/control.h"

#include <string.h>

int control_put(struct link *link, uint32_t type, json_object *value, struct error *err)
{
    SCOPED_JSON json_object *taken = value ? value : json_new_object();
    size_t size;
    const char *text = json_format(taken, false, &size);

    if (size > link->frame_max)
        return fail(err, ERROR_TOO_LARGE, "the request is over the limit of %zu bytes",
                    link->frame_max);
    link_put(link, type, 0, text, size);
    return 0;
}

int control_put_request(struct link *link, const char *op, json_object *request, struct error *err)
{
    request = request ? request : json_new_object();
    json_set_int(request, "version", CONTROL_VERSION);
    json_set_text(request, "op", op);
    return control_put(link, FRAME_REQUEST, request, err);
}

json_object *control_read_request(const struct frame *frame, struct error *err)
{
    SCOPED_JSON json_object *request =
        frame->type == FRAME_REQUEST ? json_parse_object(frame->data, frame->size, err) : NULL;
    int64_t version;

    if (!json_get_text(request, "op"))
        error_set(err, ERROR_BAD_REQUEST, "the first frame is not a request with an \"op\"");
    else if (!json_get_int(request, "version", 1, CONTROL_VERSION, &version))
        error_set(err, ERROR_NOT_SUPPORTED,
                  "this sandbox's supervisor speaks only version %d of the control protocol",
                  CONTROL_VERSION);
    else
        return TAKE(request);
    return NULL;
}

json_object *control_error_json(const struct error *error)
{
    json_object *value = json_new_object();

    json_set_text(value, "code", error_code_name(error->code));
    json_set_text(value, "message", error->message);
    return value;
}

bool control_error_read(json_object *value, struct error *error)
{
    const char *name = json_get_text(value, "code");
    const char *message = json_get_text(value, "message");
    enum error_code code = ERROR_HOST_ERROR;

    if (!value)
        return false;
    for (enum error_code each = ERROR_NONE + 1; name && each < ERROR_CODE_COUNT; each++) {
        if (!strcmp(name, error_code_name(each)))
            code = each;
    }
    error_set(error, code, "%s", message ? message : "the sandbox's supervisor gave no reason");
    return true;
}

int control_fail_link(struct error *err)
{
    if (err->code == ERROR_GUEST_LOST)
        return fail_ended(err);
    if (err->code == ERROR_GUEST_UNRESPONSIVE)
        return fail(err, ERROR_TIMED_OUT, "the sandbox did not answer in time");
    if (err->code == ERROR_GUEST_PROTOCOL)
        return fail(err, ERROR_HOST_ERROR, "the sandbox's supervisor broke the protocol");
    return -1;
}

static int check_not_failed(const struct frame *frame, struct error *err)
{
    if (frame->type != FRAME_FAILED)
        return 0;
    SCOPED_JSON json_object *failure = frame_json(frame, err);
    return control_error_read(failure, err) ? -1 : control_fail_link(err);
}

struct pollfd control_send_queued(struct link *link)
{
    struct error ignored;

    if (link_write(link, &ignored) < 0)
        fifo_drop(&link->out, fifo_size(&link->out));
    return (struct pollfd){link->fd, POLLIN | (fifo_size(&link->out) ? POLLOUT : 0), 0};
}

int control_next(struct link *link, struct frame *frame, struct error *err)
{
    const int found = link_next(link, frame, err);

    if (found <= 0)
        return found < 0 ? control_fail_link(err) : 0;
    return check_not_failed(frame, err) < 0 ? -1 : 1;
}

int control_receive(struct link *link, struct frame *frame, struct error *err)
{
    /* A supervisor that has closed its end may have said why first, so read on. */
    if (link_flush(link, err) < 0 && err->code != ERROR_GUEST_LOST)
        return control_fail_link(err);
    fifo_drop(&link->out, fifo_size(&link->out));
    if (link_receive(link, frame, err) < 0)
        return control_fail_link(err);
    return check_not_failed(frame, err);
}

json_object *control_answer(struct link *link, struct error *err)
{
    struct frame frame;

    if (control_receive(link, &frame, err) < 0)
        return NULL;
    json_object *answer = frame.type == FRAME_DONE ? frame_json(&frame, err) : NULL;
    if (!answer) {
        err->code = ERROR_GUEST_PROTOCOL;
        control_fail_link(err);
    }
    return answer;
}
