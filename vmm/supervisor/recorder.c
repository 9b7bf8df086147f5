/* The supervisor's side of its recorder. */
#include "vmm/supervisor/recorder.h"

#include <fcntl.h>
#include <sys/prctl.h>
#include <sys/socket.h>
#include <unistd.h>

#include "vmm/base/fd.h"
#include "vmm/base/message.h"
#include "vmm/supervisor/state.h"

enum {
    FD_FOLDER = 3,
    FD_LINK,
    FD_SAVES,
    FD_ENVIRONMENT,
};

/* It drops the supervisor's descriptors, above all the sandbox's lock and the VM's sockets. It ends
 * when the supervisor does, but finishes the record that it is writing. */
static _Noreturn void become_recorder(json_object *spec, int folder,
                                      const struct message_fds *sockets, struct late_egress late)
{
    const int fds[] = {
        -1, -1, -1, folder, sockets->fds[0], sockets->fds[1], late.plan ? late.environment : -1};
    const int null = open("/dev/null", O_RDWR | O_CLOEXEC);

    if (null < 0 || child_install_fds(fds, ARRAY_LEN(fds), null, (int *const[]){NULL}) < 0 ||
        close_range(ARRAY_LEN(fds), ~0U, 0) < 0 || prctl(PR_SET_DUMPABLE, 0, 0, 0, 0) < 0 ||
        prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0) < 0 ||
        prctl(PR_SET_NAME, "mayfly-recorder", 0, 0, 0) < 0)
        _exit(EXIT_MAYFLY);
    recorder_serve(spec, folder < 0 ? -1 : FD_FOLDER, FD_LINK, FD_SAVES,
                   (struct late_egress){late.plan, FD_ENVIRONMENT});
    _exit(0);
}

int recorder_start(struct recorder *recorder, json_object *spec, int folder, struct error *err)
{
    SCOPED_MESSAGE_FDS struct message_fds theirs = {0};
    int ends[2];

    if (socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, ends) < 0)
        return fail_errno(err, "cannot start the sandbox's recorder");
    recorder->link = LINK_OVER(ends[0], AUDIT_LINE_MAX);
    theirs.fds[theirs.count++] = ends[1];
    if (socketpair(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0, ends) < 0)
        return fail_errno(err, "cannot start the sandbox's recorder");
    recorder->saves = ends[0];
    theirs.fds[theirs.count++] = ends[1];

    const pid_t pid = child_fork(&recorder->process);
    if (pid == 0)
        become_recorder(spec, folder, &theirs, recorder->late_egress);
    return pid < 0 ? fail_errno(err, "cannot start the sandbox's recorder") : 0;
}

/* This waits, since a recorder that has rotated the log compresses the old file before it exits. */
void recorder_stop(struct recorder *recorder)
{
    link_close(&recorder->link);
    fd_close(&recorder->saves);
    if (recorder->process.pidfd >= 0)
        child_wait(&recorder->process, NO_DEADLINE);
}

int recorder_call(struct recorder *recorder, const char *op, json_object *request,
                  struct error *err)
{
    struct link *link = &recorder->link;

    if (control_put_request(link, op, request, err) < 0)
        return -1;
    SCOPED_JSON json_object *answer = control_answer(link, err);
    if (link->out.capacity > FRAME_DATA_MAX)
        fifo_free(&link->out);
    if (!answer && err->code == ERROR_SESSION_ENDED)
        error_set(err, ERROR_HOST_ERROR, "the process that keeps the sandbox's records has ended");
    return answer ? 0 : -1;
}

int recorder_record(struct recorder *recorder, const char *event, json_object *details,
                    struct error *err)
{
    json_object *request = json_new_object();

    json_set_text(request, "event", event);
    json_set(request, "details", details);
    return recorder_call(recorder, "record", request, err);
}

int recorder_record_for(struct recorder *recorder, json_object *request, const char *event,
                        json_object *details, struct error *err)
{
    SCOPED_JSON json_object *taken = details;
    json_object *by = spec_part(request, "by");

    /* A "by" that the recorder refuses must not keep the event itself off the record. */
    if (by) {
        json_set(taken, "by", json_object_get(by));
        if (recorder_record(recorder, event, json_object_get(taken), err) == 0)
            return 0;
        if (err->code != ERROR_INTERNAL && err->code != ERROR_BAD_REQUEST)
            return -1;
        json_object_object_del(taken, "by");
    }
    return recorder_record(recorder, event, TAKE(taken), err);
}

int recorder_admit(struct supervisor *s, struct error *err)
{
    json_object *sequences = json_get(spec_part(s->spec, "policy"), "sequences", json_type_array);

    return json_length(sequences) ? recorder_call(&s->recorder, "admit", NULL, err) : 0;
}

void recorder_finish(struct recorder *recorder, bool paused)
{
    json_object *request = json_new_object();
    struct error ignored;

    json_set_flag(request, "paused", paused);
    (void)!recorder_call(recorder, "finish", request, &ignored);
}
