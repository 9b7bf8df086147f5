#include "vmm/server/api/e2b/templates/start.h"

#include <errno.h>
#include <fcntl.h>

#include "vmm/base/fd.h"
#include "vmm/base/json_list.h"
#include "vmm/base/memory.h"
#include "vmm/base/room.h"
#include "vmm/base/units.h"
#include "vmm/sandbox/spec.h"
#include "vmm/server/api/e2b/access.h"
#include "vmm/server/api/e2b/templates/scripts.h"

/* In the sandbox's folder, so that a request which is repeated starts nothing twice. */
#define STARTED_FILE "template-started"

/* The policy judges the template by the image that it was built on, at every start and resume. */
void template_start_request(struct creation *creation, const struct template_base *base)
{
    struct sandbox_request *request = &creation->request;
    const struct vm_size size = spec_vm_size(base->build);

    request->opened_image = &base->image;
    request->image = json_get_text(base->build, "base");
    request->vm_size.memory = request->vm_size.memory ?: size.memory;
    request->vm_size.disk = request->vm_size.disk ?: size.disk;
    request->vm_size.cpus = request->vm_size.cpus ?: size.cpus;
}

/* `argument` may be NULL. */
static json_object *new_command(const char *script, const char *argument)
{
    json_object *request = json_new_object();

    json_set(request, "command",
             json_new_text_array(
                 (const char *const[]){"/bin/bash", "-l", "-c", script, "bash", argument, NULL}));
    json_set_flag(request, "login", true);
    return request;
}

static int start_once(const struct sandbox_client *client, const char *start, struct error *err)
{
    SCOPED_FD int mark =
        openat(client->folder, STARTED_FILE, O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0600);

    if (mark < 0)
        return errno == EEXIST ? 0 : fail_state_write(err, "cannot write to the sandbox's folder");
    json_object *request = new_command(start, NULL);
    json_set_flag(request, "detach", true);
    /* A client that leaves now must not leave the mark without the command. */
    return client_do(&(struct sandbox_client){client->folder, -1, .cancel = -1}, "exec", request,
                     err);
}

static int await_ready(const struct sandbox_client *client, const char *ready, struct error *err)
{
    SCOPED_ATTACHMENT struct attachment attachment = ATTACHMENT_NONE;
    json_object *request = new_command(SCRIPT_AWAIT_READY, ready);
    struct frame output;
    int news;

    json_set_flag(request, "owned", true);
    json_set_int(request, "timeout", TEMPLATE_READY_TIMEOUT);
    if (attachment_open(&attachment, client, "exec", request, err) < 0)
        return -1;
    do
        news = attachment_next(&attachment, &output, NO_DEADLINE, err);
    while (news >= 0 && news != ATTACHMENT_ENDED);
    if (news < 0)
        return -1;
    if (spec_span(attachment.exit, "exit_code") == 0)
        return 0;
    return fail(err, ERROR_TIMED_OUT, "its ready command was ended, or did not succeed within %s",
                units_format_duration(TEMPLATE_READY_TIMEOUT).text);
}

int template_start_commands(const struct http_call *call, struct session *session,
                            const struct template_base *base, struct error *err)
{
    const struct sandbox_client *client = ACCESS_CLIENT(session, call->x);
    const char *start = json_get_text(base->build, "start");
    const char *ready = json_get_text(base->build, "ready");
    struct error ignored;

    if ((!start || start_once(client, start, err) == 0) &&
        (!ready || await_ready(client, ready, err) == 0))
        return 0;
    /* With an Idempotency-Key, a client that has left may come back for it. */
    if (err->code != ERROR_INTERRUPTED || !exchange_header(call->x, "Idempotency-Key"))
        (void)!sessions_kill(session, err->code == ERROR_INTERRUPTED ? "abandoned" : "failed", NULL,
                             &ignored);
    return fail_within(err, "cannot start the template");
}
