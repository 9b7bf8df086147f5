/* Making and freeing jobs. */
#include <fcntl.h>
#include <sys/ioctl.h>
#include <unistd.h>

#include "guest-agent/process/job.h"
#include "guest-agent/process/launch.h"
#include "vmm/base/fd.h"
#include "vmm/base/memory.h"

/* The child's ends of the streams and of the report pipe. */
struct child_ends {
    int streams[3];
    int report;
};

static void close_ends(struct child_ends *ends)
{
    for (size_t i = 0; i < ARRAY_LEN(ends->streams); i++)
        fd_close(&ends->streams[i]);
    fd_close(&ends->report);
}

static int duplicate(int fd, int *copy)
{
    *copy = fcntl(fd, F_DUPFD_CLOEXEC, 0);
    return *copy < 0 ? -1 : 0;
}

/* Only our end is non-blocking. */
static int open_pipe(int *ours, int *theirs, bool we_write)
{
    int ends[2];

    if (pipe2(ends, O_CLOEXEC) < 0)
        return -1;
    *ours = ends[we_write];
    *theirs = ends[!we_write];
    return fcntl(*ours, F_SETFL, O_NONBLOCK);
}

static int open_pipes(struct job *job, bool merged, int streams[3])
{
    if (open_pipe(&job->input, &streams[0], true) < 0 ||
        open_pipe(&job->outputs[0].fd, &streams[1], false) < 0)
        return -1;
    if (merged)
        return duplicate(streams[1], &streams[2]);
    return open_pipe(&job->outputs[1].fd, &streams[2], false);
}

static int open_terminal(struct job *job, int terminals, json_object *wanted, int streams[3])
{
    int64_t rows;
    int64_t columns;
    int locked = 0;

    job->terminal = openat(terminals, "ptmx", O_RDWR | O_NOCTTY | O_NONBLOCK | O_CLOEXEC);
    if (job->terminal < 0 || ioctl(job->terminal, TIOCSPTLCK, &locked) < 0)
        return -1;
    if (json_get_int(wanted, "rows", 0, UINT16_MAX, &rows) &&
        json_get_int(wanted, "columns", 0, UINT16_MAX, &columns)) {
        struct winsize size = {.ws_row = (uint16_t)rows, .ws_col = (uint16_t)columns};
        ioctl(job->terminal, TIOCSWINSZ, &size);
    }
    streams[0] = ioctl(job->terminal, TIOCGPTPEER, O_RDWR | O_NOCTTY | O_CLOEXEC);
    if (streams[0] < 0 || duplicate(streams[0], &streams[1]) < 0 ||
        duplicate(streams[0], &streams[2]) < 0 || duplicate(job->terminal, &job->input) < 0)
        return -1;
    return duplicate(job->terminal, &job->outputs[0].fd);
}

static int spawn(struct job *job, json_object *request, struct groups *groups, int terminals,
                 struct error *err)
{
    SCOPED(close_ends) struct child_ends ends = {{-1, -1, -1}, -1};
    json_object *terminal = json_get(request, "terminal", json_type_object);
    int status = terminal ? open_terminal(job, terminals, terminal, ends.streams)
                          : open_pipes(job, json_get_flag(request, "merge_stderr"), ends.streams);

    if (status < 0 || open_pipe(&job->report, &ends.report, false) < 0)
        return fail_errno(err, "cannot make the command's streams");
    if (group_create(groups, &job->group, job->id, err) < 0)
        return -1;
    job->pid = group_fork(&job->group);
    if (job->pid == 0)
        launch(request, ends.streams, ends.report);
    if (job->pid > 0)
        return 0;
    error_set_errno(err, "cannot start a process in the guest");
    group_release(groups, &job->group, job->id);
    return -1;
}

struct job *job_start(const struct frame *request, struct groups *groups, int terminals,
                      struct error *err)
{
    SCOPED_JSON json_object *fields = frame_json(request, err);

    if (!fields)
        return NULL;
    struct job *job = memory_new(1, sizeof(*job));
    *job = (struct job){.id = request->id,
                        .group = {.fd = -1},
                        .terminal = -1,
                        .report = -1,
                        .input = -1,
                        .outputs = {{.fd = -1}, {.fd = -1}}};
    if (spawn(job, fields, groups, terminals, err) == 0)
        return job;
    job_free(job);
    return NULL;
}

void job_free(struct job *job)
{
    fd_close(&job->group.fd);
    fd_close(&job->terminal);
    fd_close(&job->report);
    fd_close(&job->input);
    fd_close(&job->outputs[0].fd);
    fd_close(&job->outputs[1].fd);
    fifo_free(&job->backlog);
    free(job);
}
