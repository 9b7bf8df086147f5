#include "vmm/image/conversion.h"

#include <errno.h>
#include <fcntl.h>
#include <poll.h>
#include <signal.h>
#include <string.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <unistd.h>

#include "vmm/base/buffer.h"
#include "vmm/base/clock.h"
#include "vmm/base/fd.h"
#include "vmm/base/paths.h"
#include "vmm/base/room.h"
#include "vmm/image/fetcher.h"
#include "vmm/image/folder.h"
#include "vmm/image/meter.h"
#include "vmm/image/protocol.h"
#include "vmm/image/store.h"
#include "vmm/jail/jail.h"

extern const struct seccomp_filter seccomp_convert;

struct run {
    const struct conversion *job;
    struct child converter;
    int control;
    int answer;
    struct fetcher fetcher;
    struct meter meter;
};

static void run_destroy(struct run *run)
{
    child_destroy(&run->converter);
    fetcher_stop(&run->fetcher);
    fd_close(&run->control);
    fd_close(&run->answer);
    meter_clear(&run->meter);
}

static int write_request(const struct conversion *job, struct error *err)
{
    static const char *const sources[] = {
        [FROM_FOLDER] = "folder",
        [FROM_ARCHIVE] = "archive",
        [FROM_REGISTRY] = "registry",
        [FROM_CHANGES] = "changes",
    };
    SCOPED_JSON json_object *request = json_new_object();
    SCOPED_FD int fd = image_store_scratch(err);
    size_t size;

    if (fd < 0)
        return -1;
    json_set_text(request, "source", sources[job->source]);
    json_set_int(request, "max_size", (int64_t)MIN(job->options->max_size, INT64_MAX / 4));
    json_set_text(request, "name", job->reference->name);
    json_set_text(request, "select", job->options->select);
    json_set_text(request, "reference", job->reference->version);
    json_set_text(request, "known", job->known);
    const char *text = json_format(request, false, &size);
    if (fd_write_at(fd, text, size, 0) < 0)
        return fail_state_write(err, "cannot write to the image store");
    return fd_take(&fd);
}

static int start_converter(struct run *run, int output, struct error *err)
{
    const struct conversion *job = run->job;
    char program[PATH_MAX];
    int ends[2];

    if (paths_shipped(CONVERTER_PROGRAM, program, err) < 0)
        return -1;
    if (socketpair(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0, ends) < 0)
        return fail_errno(err, "cannot start the converter");
    run->control = ends[0];
    SCOPED_FD int control = ends[1];
    SCOPED_FD int request = write_request(job, err);
    SCOPED_FD int spool = image_store_scratch(err);
    SCOPED_FD int copy = image_store_scratch(err);
    run->answer = image_store_scratch(err);
    if (request < 0 || spool < 0 || copy < 0 || run->answer < 0)
        return -1;

    bool has_file = job->source == FROM_ARCHIVE || job->source == FROM_CHANGES;
    const int fds[CONVERTER_FD_COUNT] = {
        [CONVERTER_REQUEST] = request,
        [CONVERTER_ANSWER] = run->answer,
        [CONVERTER_STDERR] = -1,
        [CONVERTER_CONTROL] = control,
        [CONVERTER_OUTPUT] = output,
        [CONVERTER_SPOOL] = spool,
        [CONVERTER_COPY] = copy,
        [CONVERTER_INPUT] = has_file ? job->input : -1,
        [CONVERTER_BASE] = job->source == FROM_CHANGES ? job->base : -1,
    };
    uint64_t size_max = job->options->max_size ? job->options->max_size : IMAGE_SIZE_DEFAULT;
    const struct jail_spec spec = {
        .program = program,
        .argv = (const char *const[]){CONVERTER_PROGRAM, NULL},
        .fds = fds,
        .fd_count = ARRAY_LEN(fds),
        .filter = &seccomp_convert,
        .memory_max = CONVERTER_MEMORY_MAX,
        .file_size_max = MIN(size_max, INT64_MAX / 4) + GIB, /* room for the image's tables */
    };
    return jail_spawn(&spec, &run->converter, err) < 0 ? -1 : 0;
}

/* A dead converter is not an error here. The next receive detects it. */
static int reply(struct run *run, int fd, struct error *err)
{
    const struct image_message message = {.type = IMAGE_FILE};

    if (image_message_send(run->control, &message, fd) < 0 && errno != EPIPE && errno != ECONNRESET)
        return fail_errno(err, "cannot talk to the converter");
    return 0;
}

static int serve_file(struct run *run, const char *name, struct error *err)
{
    SCOPED_FD int fd = -1;
    int status = run->job->source == FROM_REGISTRY ? fetcher_open(&run->fetcher, name, &fd, err)
                                                   : folder_open(run->job->input, name, &fd, err);

    return status < 0 ? -1 : reply(run, fd, err);
}

/* The jailed converter may lack our user's access to the files, so it gets the folder as a tar
 * stream. */
static int serve_folder(struct run *run, struct error *err)
{
    int ends[2];

    if (socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, ends) < 0)
        return fail_errno(err, "cannot talk to the converter");
    SCOPED_FD int writer = ends[0];
    SCOPED_FD int reader = ends[1];
    if (reply(run, reader, err) < 0)
        return -1;
    fd_close(&reader);
    return folder_pack(run->job->input, writer, &run->meter, run->job->options->notice, err);
}

/* Returns 1 after serving one message, and 0 once the converter has ended. */
static int serve(struct run *run, struct error *err)
{
    enum conversion_source source = run->job->source;
    struct pollfd waits[] = {
        {run->fetcher.socket, POLLIN, 0}, {run->control, POLLIN, 0}, {run->job->cancel, POLLIN, 0}};
    struct image_message message = {0};

    if (TEMP_FAILURE_RETRY(poll(waits, ARRAY_LEN(waits), -1)) < 0)
        return fail_errno(err, "cannot wait for the converter");
    if (waits[2].revents)
        return fail_pull_interrupted(err);
    /* The registry client sends a message only on failure. It does so before the converter can see
     * a truncated file. */
    if (waits[0].revents)
        return fetcher_failure(&run->fetcher, err);

    int status = image_message_receive(run->control, &message, NULL);
    if (status <= 0)
        return status < 0 ? fail_errno(err, "cannot talk to the converter") : 0;
    if (message.type == IMAGE_PROGRESS)
        meter_show(&run->meter, message.done, message.total);
    else if (message.type == IMAGE_OPEN && (source == FROM_FOLDER || source == FROM_REGISTRY))
        status = serve_file(run, message.text, err);
    else if (message.type == IMAGE_PACK && source == FROM_FOLDER)
        status = serve_folder(run, err);
    else
        return fail(err, ERROR_BAD_IMAGE, "the converter asked for what it may not have");
    return status < 0 ? -1 : 1;
}

/* Checks only the size and the magic. Only a guest's kernel parses the rest, which is untrusted. */
static bool looks_like_image(int output)
{
    struct stat info;
    char magic[4];

    return fstat(output, &info) == 0 && info.st_size % (off_t)(4 * KIB) == 0 &&
           fd_read_at(output, magic, sizeof(magic), 0) == 0 && memcmp(magic, "hsqs", 4) == 0;
}

static int check_answer(const struct run *run, json_object *answer, int output, struct error *err)
{
    json_object *failure = json_get(answer, "error", json_type_object);

    if (failure) {
        image_error_adopt(err, json_get_text(failure, "code"), json_get_text(failure, "message"));
        return -1;
    }
    if (json_get_flag(answer, "unchanged") ? !run->job->known : !looks_like_image(output))
        return fail(err, ERROR_BAD_IMAGE, "the converter made no image");
    return 0;
}

static json_object *read_answer(struct run *run, struct error *err)
{
    SCOPED_BUFFER struct buffer text = {0};
    int status = child_wait(&run->converter, clock_now() + 60 * SECOND);

    if (status == CONVERTER_EXIT_DISK_FULL) {
        errno = ENOSPC;
        room_set_error(err, "cannot write to the image store");
        return NULL;
    }
    if (status == 128 + SIGKILL)
        error_set(err, ERROR_TOO_LARGE,
                  "the converter was killed, or ran out of memory or CPU time");
    else if (status == CONVERTER_EXIT_NO_MEMORY)
        error_set(err, ERROR_TOO_LARGE, "the converter is out of memory");
    else if (status == 1)
        error_set(err, ERROR_HOST_ERROR, "the converter could not write its answer");
    else if (status != 0)
        error_set(err, ERROR_BAD_IMAGE, "the converter ended abnormally, with status %d", status);
    else if (buffer_read_fd(&text, run->answer, "the image's config", IMAGE_RECORD_MAX, err) == 0)
        return json_parse_object(text.data, text.size, err);
    return NULL;
}

json_object *conversion_run(const struct conversion *job, int output, struct error *err)
{
    SCOPED(run_destroy)
    struct run run = {job, CHILD_NONE, -1, -1, FETCHER_NONE, {0}};
    bool pulling = job->source == FROM_REGISTRY;
    int status;

    if (job->options->show_progress)
        meter_start(&run.meter, pulling ? "Pulling" : "Importing", job->reference->name);
    if (start_converter(&run, output, err) < 0 ||
        (pulling && fetcher_start(&run.fetcher, job->reference, job->options->plain_http, err) < 0))
        return NULL;
    do
        status = serve(&run, err);
    while (status > 0);

    SCOPED_JSON json_object *answer = status < 0 ? NULL : read_answer(&run, err);
    if (!answer || check_answer(&run, answer, output, err) < 0 ||
        (pulling && fetcher_finish(&run.fetcher, job->cancel, err) < 0))
        return NULL;
    return TAKE(answer);
}
