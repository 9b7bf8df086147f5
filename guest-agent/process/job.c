/* A running job: moves its streams, obeys the host, and reports its start and end. */
#include "guest-agent/process/job.h"

#include <errno.h>
#include <fcntl.h>
#include <signal.h>
#include <sys/ioctl.h>
#include <sys/wait.h>
#include <termios.h>
#include <unistd.h>

#include "guest-agent/process/launch.h"
#include "vmm/base/fd.h"

enum {
    WAIT_REPORT,
    WAIT_INPUT,
    WAIT_OUTPUTS
};

/* A frame costs far more than a write to a pipe, so reading pauses after a small one. */
#define SMALL_READ (4 * KIB)
#define PAUSE_TIME (4 * MILLISECOND)
/* Output is left in its pipe while this much waits to be sent. */
#define UNSENT_MAX (128 * KIB)
/* A stream that fills its pipe is given a larger one, for fewer frames and context switches. */
#define PIPE_DEFAULT_SIZE (64 * KIB)
/* How often to poll a terminal whose input has ended. The interval grows from MIN to MAX. */
#define END_OF_FILE_WAIT_MIN (10 * MILLISECOND)
#define END_OF_FILE_WAIT_MAX (250 * MILLISECOND)

void job_attach(struct job *job, struct link *link, const uint32_t unread[2])
{
    job->link = link;
    job->announced = job->exit_sent = false;
    for (size_t i = 0; i < ARRAY_LEN(job->outputs); i++) {
        job->outputs[i].ended = false;
        job->outputs[i].credit =
            job->stopping ? STREAM_TAIL_MAX : STREAM_WINDOW - MIN(unread[i], STREAM_WINDOW);
    }
}

bool job_is_over(const struct job *job)
{
    return job->failed || (job->exit_sent && job->outputs[0].ended && job->outputs[1].ended);
}

/* Returns how much was taken. Input that nothing will ever read counts as taken. */
static size_t write_input(struct job *job, const char *data, size_t size)
{
    ssize_t count = job->input < 0 ? -1 : write(job->input, data, size);

    if (count >= 0) {
        job->consumed += (size_t)count;
        return (size_t)count;
    }
    if (job->input >= 0 && errno == EAGAIN)
        return 0;
    fd_close(&job->input);
    return size;
}

static bool awaits_end_of_file(const struct job *job)
{
    return job->terminal >= 0 && job->input_ended && fifo_size(&job->backlog) == 0 &&
           !job->reaped && !job->stopping;
}

/* An end-of-file key that is waiting counts as input here, though FIONREAD would not count it. */
static bool has_unread_input(int terminal)
{
    SCOPED_FD int slave = ioctl(terminal, TIOCGPTPEER, O_RDONLY | O_NOCTTY | O_CLOEXEC);

    return poll(&(struct pollfd){slave, POLLIN, 0}, 1, 0) > 0;
}

/*
 * A terminal cannot be half closed, so the end of input is typed as its end-of-file key. One key is
 * not enough: each reader takes its own, and a line editor that switches the terminal to raw mode
 * loses one that was typed before. So it is typed again whenever all input has been read.
 */
static void type_end_of_file(struct job *job, int64_t now)
{
    struct termios modes;

    if (!awaits_end_of_file(job) || now < job->end_of_file_at)
        return;
    job->end_of_file_wait =
        MIN(MAX(job->end_of_file_wait * 3 / 2, END_OF_FILE_WAIT_MIN), END_OF_FILE_WAIT_MAX);
    job->end_of_file_at = now + job->end_of_file_wait;
    if (has_unread_input(job->terminal) || tcgetattr(job->terminal, &modes) < 0)
        return;
    /* A line editor takes the key as the end only on an empty line. */
    const bool ends_line = job->mid_line && !(modes.c_lflag & ICANON);
    const cc_t key = ends_line ? '\n' : modes.c_cc[VEOF];
    if (key != _POSIX_VDISABLE && write(job->terminal, &key, 1) == 1 && ends_line)
        job->mid_line = false;
}

static int take_input(struct job *job, const struct frame *frame, struct error *err)
{
    job->input_ended |= frame->size == 0;
    if (job->input_ended)
        return 0;
    if (fifo_size(&job->backlog) + frame->size > STREAM_WINDOW)
        return fail_protocol(err, "input came without credit");
    job->mid_line = frame->data[frame->size - 1] != '\n';
    if (job->terminal < 0 && frame->size >= PIPE_DEFAULT_SIZE && job->consumed == 0)
        fcntl(job->input, F_SETPIPE_SZ, FRAME_DATA_MAX);
    size_t taken = fifo_size(&job->backlog) ? 0 : write_input(job, frame->data, frame->size);
    fifo_append(&job->backlog, frame->data + taken, frame->size - taken);
    return 0;
}

static struct job_output *find_output(struct job *job, uint32_t stream, struct error *err)
{
    if (stream == FRAME_STDOUT || stream == FRAME_STDERR)
        return &job->outputs[stream - FRAME_STDOUT];
    (void)fail_protocol(err, "there is no such stream");
    return NULL;
}

static int take_credit(struct job *job, const struct frame *frame, struct error *err)
{
    struct credit credit;

    if (frame_copy(frame, &credit, sizeof(credit), err) < 0)
        return -1;
    struct job_output *output = find_output(job, credit.stream, err);
    if (output && !job->stopping)
        output->credit += credit.bytes;
    return output ? 0 : -1;
}

static void send_signal(const struct job *job, int number)
{
    group_signal(&job->group, job->reaped ? 0 : job->pid, number);
}

static int close_output(struct job *job, uint32_t stream, struct error *err)
{
    struct job_output *output = find_output(job, stream, err);

    if (!output)
        return -1;
    fd_close(&output->fd);
    if (job->terminal >= 0 && stream == FRAME_STDOUT) {
        /* The last close hangs the terminal up. */
        fd_close(&job->input);
        fd_close(&job->terminal);
    }
    return 0;
}

static void stop(struct job *job)
{
    send_signal(job, SIGKILL);
    if (!job->stopping)
        job->outputs[0].credit = job->outputs[1].credit = STREAM_TAIL_MAX;
    job->stopping = true;
}

int job_handle(struct job *job, const struct frame *frame, struct error *err)
{
    struct terminal_size size;
    uint32_t number;

    switch (frame->type) {
    case FRAME_STDIN:
        return take_input(job, frame, err);
    case FRAME_CREDIT:
        return take_credit(job, frame, err);
    case FRAME_CLOSE:
        if (frame_copy(frame, &number, sizeof(number), err) < 0)
            return -1;
        return close_output(job, number, err);
    case FRAME_SIGNAL:
        if (frame_copy(frame, &number, sizeof(number), err) < 0)
            return -1;
        send_signal(job, (int)number);
        return 0;
    case FRAME_RESIZE:
        if (frame_copy(frame, &size, sizeof(size), err) < 0)
            return -1;
        ioctl(job->terminal, TIOCSWINSZ, &(struct winsize){size.rows, size.columns, 0, 0});
        return 0;
    case FRAME_STOP:
        stop(job);
        return 0;
    default:
        return fail_frame(frame, err);
    }
}

int64_t job_plan(const struct job *job, int64_t now, struct pollfd waits[JOB_WAITS])
{
    bool flowing = job->link && job->announced && fifo_size(&job->link->out) < UNSENT_MAX;
    int64_t wake = awaits_end_of_file(job) ? job->end_of_file_at : NO_DEADLINE;

    waits[WAIT_REPORT] = (struct pollfd){job->link ? job->report : -1, POLLIN, 0};
    waits[WAIT_INPUT] = (struct pollfd){fifo_size(&job->backlog) ? job->input : -1, POLLOUT, 0};
    for (size_t i = 0; i < ARRAY_LEN(job->outputs); i++) {
        const struct job_output *output = &job->outputs[i];
        bool open = flowing && output->credit > 0 && output->fd >= 0;
        bool paused = open && now < output->paused_until;

        /* A paused stream still wakes us when it ends. */
        waits[WAIT_OUTPUTS + i] = (struct pollfd){open ? output->fd : -1, paused ? 0 : POLLIN, 0};
        if (paused)
            wake = MIN(wake, output->paused_until);
    }
    return wake;
}

static void read_report(struct job *job)
{
    struct error failure;
    ssize_t count = read(job->report, &failure, sizeof(failure));

    if (count < 0)
        return;
    fd_close(&job->report);
    if (count != sizeof(failure))
        return;
    job->failed = true;
    link_put_failure(job->link, job->id, &failure);
}

static void advance_input(struct job *job, short events)
{
    /* Once its slave side is closed, a terminal always polls as ready but accepts no input. */
    if (events & POLLHUP)
        fd_close(&job->input);
    if (events || job->input < 0)
        fifo_drop(&job->backlog,
                  write_input(job, fifo_front(&job->backlog), fifo_size(&job->backlog)));
    if (job->input_ended && fifo_size(&job->backlog) == 0)
        fd_close(&job->input);
}

/* Sends one read's worth. Returns whether there was any. */
static bool forward_output(struct job *job, uint32_t stream, int64_t now)
{
    struct job_output *output = &job->outputs[stream - FRAME_STDOUT];
    size_t wanted = MIN(output->credit, FRAME_DATA_MAX);
    char *room = link_reserve(job->link, wanted);
    ssize_t count = read(output->fd, room, wanted);

    if (count <= 0) {
        if (count == 0 || errno != EAGAIN)
            fd_close(&output->fd);
        return false;
    }
    link_commit(job->link, stream, job->id, (size_t)count);
    output->credit -= (size_t)count;
    if ((size_t)count < SMALL_READ && job->terminal < 0)
        output->paused_until = now + PAUSE_TIME;
    if (count == PIPE_DEFAULT_SIZE && fcntl(output->fd, F_GETPIPE_SZ) == PIPE_DEFAULT_SIZE)
        fcntl(output->fd, F_SETPIPE_SZ, FRAME_DATA_MAX);
    return true;
}

static void advance_output(struct job *job, uint32_t stream, short events, int64_t now)
{
    struct job_output *output = &job->outputs[stream - FRAME_STDOUT];

    if (job->stopping) {
        /* Something outside the group may hold the pipe, so its end is not waited for. */
        while (output->fd >= 0 && output->credit > 0 && forward_output(job, stream, now))
            continue;
        fd_close(&output->fd);
    } else if (events && output->fd >= 0) {
        forward_output(job, stream, now);
    }
    if (output->fd >= 0 || output->ended)
        return;
    output->ended = true;
    link_put(job->link, stream, job->id, NULL, 0);
}

static int unread_size(const struct job_output *output)
{
    int size = 0;

    return output->fd >= 0 && ioctl(output->fd, FIONREAD, &size) == 0 ? size : 0;
}

static void send_exit(struct job *job)
{
    SCOPED_JSON json_object *outcome = json_new_object();

    if (WIFSIGNALED(job->wait_status))
        json_set_int(outcome, "signal", WTERMSIG(job->wait_status));
    else
        json_set_int(outcome, "exit_code", WEXITSTATUS(job->wait_status));
    json_set_int(outcome, "oom_kills", group_oom_kills(&job->group));
    json_set_int(outcome, "stdout_left", unread_size(&job->outputs[0]));
    json_set_int(outcome, "stderr_left", unread_size(&job->outputs[1]));
    job->exit_sent = true;
    link_put_json(job->link, FRAME_EXITED, job->id, outcome);
}

void job_advance(struct job *job, int64_t now, const struct pollfd waits[JOB_WAITS])
{
    advance_input(job, waits[WAIT_INPUT].revents);
    type_end_of_file(job, now);
    if (!job->link)
        return;
    if (waits[WAIT_REPORT].revents)
        read_report(job);
    if (job->report >= 0 || job->failed)
        return;
    const uint32_t pid = (uint32_t)job->pid;
    if (!job->announced)
        link_put(job->link, FRAME_STARTED, job->id, &pid, sizeof(pid));
    job->announced = true;

    if (job->consumed >= STREAM_WINDOW / 4) {
        struct credit credit = {FRAME_STDIN, (uint32_t)job->consumed};
        job->consumed = 0;
        link_put(job->link, FRAME_CREDIT, job->id, &credit, sizeof(credit));
    }
    advance_output(job, FRAME_STDOUT, waits[WAIT_OUTPUTS].revents, now);
    advance_output(job, FRAME_STDERR, waits[WAIT_OUTPUTS + 1].revents, now);
    if (job->reaped && !job->exit_sent)
        send_exit(job);
}
