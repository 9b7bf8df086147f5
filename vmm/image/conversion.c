#include "vmm/image/conversion.h"

#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <poll.h>
#include <signal.h>
#include <stdio.h>
#include <string.h>
#include <sys/socket.h>
#include <unistd.h>

#include "vmm/base/buffer.h"
#include "vmm/base/clock.h"
#include "vmm/base/fd.h"
#include "vmm/base/paths.h"
#include "vmm/base/room.h"
#include "vmm/image/folder.h"
#include "vmm/image/meter.h"
#include "vmm/image/record.h"
#include "vmm/image/store.h"
#include "vmm/jail/jail.h"

#define SIZE_LIMIT_MAX (INT64_MAX / 8) /* so that sums of sizes cannot overflow */

extern const struct seccomp_filter seccomp_convert;

struct run {
    const struct conversion *job;
    struct child converter;
    int control;
    int answer;
    struct meter meter;
    struct image_files parent; /* job->files, as they were at the start */
    uint64_t output_used;      /* by the layers that have been announced */
    size_t blobs_opened;
};

static void run_destroy(struct run *run)
{
    child_destroy(&run->converter);
    fd_close(&run->control);
    fd_close(&run->answer);
    meter_clear(&run->meter);
}

static int write_request(const struct conversion *job, struct error *err)
{
    SCOPED_JSON json_object *request =
        job->request ? json_object_get(job->request) : json_new_object();
    SCOPED_FD int fd = image_store_scratch(err);
    size_t size;

    if (fd < 0)
        return -1;
    json_set_int(request, "job", job->job);
    json_set_int(request, "max_size", (int64_t)MIN(job->options->max_size, SIZE_LIMIT_MAX));
    json_set_int(request, "quota", (int64_t)MIN(job->options->quota, SIZE_LIMIT_MAX));
    json_set_text(request, "name", job->name);
    json_set_int(request, "parent_layers", (int64_t)job->files->count);
    json_set_int(request, "source_layers", job->source ? (int64_t)job->source->count : 0);
    const char *text = json_format(request, false, &size);
    if (fd_write_at(fd, text, size, 0) < 0)
        return fail_state_write(err, "cannot write to the image store");
    return fd_take(&fd);
}

static int start_converter(struct run *run, struct error *err)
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

    const int fds[CONVERTER_FD_COUNT] = {
        [CONVERTER_REQUEST] = request,
        [CONVERTER_ANSWER] = run->answer,
        [CONVERTER_STDERR] = -1,
        [CONVERTER_CONTROL] = control,
        [CONVERTER_OUTPUT] = job->files->output,
        [CONVERTER_SPOOL] = spool,
        [CONVERTER_COPY] = copy,
        [CONVERTER_INPUT] = job->job == CONVERT_FOLDER ? -1 : job->input,
    };
    uint64_t size_max = job->options->max_size ? job->options->max_size : IMAGE_SIZE_DEFAULT;
    const struct jail_spec spec = {
        .program = program,
        .argv = (const char *const[]){CONVERTER_PROGRAM, NULL},
        .fds = fds,
        .fd_count = ARRAY_LEN(fds),
        .filter = &seccomp_convert,
        .memory_max = CONVERTER_MEMORY_MAX,
        /* Room for the layers, for what they copy from lower ones, and for their tables */
        .file_size_max = 2 * MIN(size_max, SIZE_LIMIT_MAX) + GIB,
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

#define fail_not_allowed(err)                                                                      \
    fail(err, ERROR_BAD_IMAGE, "the converter asked for what it may not have")

/* The order matters: a layer's source names every blob that the converter has seen by then. */
static int open_next_blob(struct run *run, const char *name, int *fd, struct error *err)
{
    const struct conversion *job = run->job;

    if (run->blobs_opened == job->blob_count || strncmp(name, "blobs/", 6) != 0 ||
        strcmp(name + 6, job->blobs[run->blobs_opened].digest) != 0)
        return fail_not_allowed(err);
    run->blobs_opened++;
    return fetcher_open(job->fetcher, name, fd, err);
}

static int open_file(struct run *run, const char *name, int *fd, struct error *err)
{
    switch (run->job->job) {
    case CONVERT_FOLDER:
        return folder_open(run->job->input, name, fd, err);
    case CONVERT_MANIFEST:
        return fetcher_open(run->job->fetcher, name, fd, err);
    case CONVERT_BLOBS:
        return open_next_blob(run, name, fd, err);
    default:
        return fail_not_allowed(err);
    }
}

static int serve_file(struct run *run, const char *name, struct error *err)
{
    SCOPED_FD int fd = -1;

    return open_file(run, name, &fd, err) < 0 ? -1 : reply(run, fd, err);
}

/* The file is opened afresh, so that the converter shares no offset with other users of it. */
static int serve_layer(struct run *run, uint64_t index, struct error *err)
{
    const struct image_files *files = index < run->parent.count ? &run->parent : run->job->source;

    if (files != &run->parent)
        index -= run->parent.count;
    if (!files || index >= files->count)
        return fail_not_allowed(err);
    SCOPED_FD int fd = open(fd_path(files->layers[index].fd).text, O_RDONLY | O_CLOEXEC);
    return fd < 0 ? fail_errno(err, "cannot open a stored layer") : reply(run, fd, err);
}

/*
 * Checks only the size and the magic. Only a guest's kernel, or another converter, parses the rest.
 *
 * The layer is hashed before the converter gets the next blob. So a blob that takes the converter
 * over cannot change the layers below it, which other images may come to share.
 */
static int add_layer(struct run *run, uint64_t below, uint64_t size, struct error *err)
{
    struct image_files *files = run->job->files;
    struct image_file layer = {
        .fd = files->output, .offset = run->output_used, .size = size, .is_new = true};
    char magic[4];

    if (below > files->count || below >= LAYERS_MAX || size == 0 || size > LAYER_SIZE_MAX ||
        size % LAYER_BLOCK_SIZE || fd_read_at(layer.fd, magic, sizeof(magic), layer.offset) < 0 ||
        memcmp(magic, "hsqs", sizeof(magic)) != 0)
        return fail(err, ERROR_BAD_IMAGE, "the converter made no image");
    if (image_file_hash(&layer, -1) < 0)
        return fail_errno(err, "cannot read the new layer");
    if (run->blobs_opened > 0)
        snprintf(layer.source, sizeof(layer.source), "%s",
                 run->job->blobs[run->blobs_opened - 1].source.hex);
    run->output_used += size;
    files->layers[below] = layer;
    files->count = below + 1;
    return reply(run, -1, err);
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

static int answer_message(struct run *run, const struct image_message *message, struct error *err)
{
    const enum converter_job job = run->job->job;

    if (message->type == IMAGE_PROGRESS) {
        meter_show(&run->meter, message->done, message->total);
        return 0;
    }
    if (message->type == IMAGE_OPEN)
        return serve_file(run, message->text, err);
    if (message->type == IMAGE_PACK && job == CONVERT_FOLDER)
        return serve_folder(run, err);
    if (message->type == IMAGE_OPEN_LAYER)
        return serve_layer(run, message->done, err);
    if (message->type == IMAGE_ADD_LAYER && converter_job_makes_image(job))
        return add_layer(run, message->done, message->total, err);
    return fail_not_allowed(err);
}

/* Returns 1 after serving one message, and 0 once the converter has ended. */
static int serve(struct run *run, struct error *err)
{
    struct fetcher *fetcher = run->job->fetcher;
    struct pollfd waits[] = {{fetcher ? fetcher->socket : -1, POLLIN, 0},
                             {run->control, POLLIN, 0},
                             {run->job->cancel, POLLIN, 0}};
    struct image_message message = {0};

    if (TEMP_FAILURE_RETRY(poll(waits, ARRAY_LEN(waits), -1)) < 0)
        return fail_errno(err, "cannot wait for the converter");
    if (waits[2].revents)
        return fetcher ? fail_pull_interrupted(err)
                       : fail(err, ERROR_INTERRUPTED, "it was interrupted");
    /* The registry client sends a message only on failure. It does so before the converter can see
     * a truncated file. */
    if (waits[0].revents)
        return fetcher_failure(fetcher, err);

    int status = image_message_receive(run->control, &message, NULL);
    if (status <= 0)
        return status < 0 ? fail_errno(err, "cannot talk to the converter") : 0;
    return answer_message(run, &message, err) < 0 ? -1 : 1;
}

static int check_answer(const struct run *run, json_object *answer, struct error *err)
{
    json_object *failure = json_get(answer, "error", json_type_object);
    struct image_files *files = run->job->files;
    int64_t layers;
    int64_t ranges;

    if (failure) {
        image_error_adopt(err, json_get_text(failure, "code"), json_get_text(failure, "message"));
        return -1;
    }
    if (!converter_job_makes_image(run->job->job))
        return 0;
    if (!json_get_int(answer, "layers", 1, (int64_t)files->count, &layers) ||
        !json_get_int(answer, "mask_ranges", 0, MASK_RANGES_MAX, &ranges))
        return fail(err, ERROR_BAD_IMAGE, "the converter made no image");
    files->count = (size_t)layers;
    return image_files_finish(files, run->output_used, (size_t)ranges, err);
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

json_object *conversion_run(const struct conversion *job, struct error *err)
{
    static const char *const verbs[] = {
        [CONVERT_FOLDER] = "Importing", [CONVERT_ARCHIVE] = "Importing",
        [CONVERT_MANIFEST] = "Pulling", [CONVERT_BLOBS] = "Pulling",
        [CONVERT_STEP] = "Storing",     [CONVERT_EXPORT] = "Exporting",
    };
    SCOPED(run_destroy)
    struct run run = {job, CHILD_NONE, .control = -1, .answer = -1, .parent = *job->files};
    int status;

    if (job->options->show_progress)
        meter_start(&run.meter, verbs[job->job], job->name);
    if (job->files->output < 0)
        job->files->output = image_store_scratch(err);
    if (job->files->output < 0 || start_converter(&run, err) < 0)
        return NULL;
    do
        status = serve(&run, err);
    while (status > 0);

    SCOPED_JSON json_object *answer = status < 0 ? NULL : read_answer(&run, err);
    return answer && check_answer(&run, answer, err) == 0 ? TAKE(answer) : NULL;
}

json_object *conversion_record(json_object *answer, const char *origin)
{
    json_object *record = json_new_object();
    int64_t files;

    json_set_text(record, "name", NULL); /* so that it is printed first */
    json_set_text(record, "origin", origin);
    if (json_get_int(answer, "files", 0, IMAGE_ENTRIES_MAX + 1, &files))
        json_set_int(record, "files", files);
    return record;
}

int conversion_take_manifest(json_object *record, json_object *answer, struct error *err)
{
    const char *digest = json_get_text(answer, "manifest_digest");

    if (image_digest_hex(digest))
        json_set_text(record, "manifest_digest", digest);
    return image_record_apply(record, json_get(answer, "settings", json_type_object), err);
}

int conversion_store(const char *name, const struct image_files *files, json_object *record,
                     const struct image_options *options, struct error *err)
{
    const struct image_commit commit = {.place = {.name = name, .owner = options->owner},
                                        .files = files,
                                        .record = record,
                                        .quota = options->quota};

    return image_record_apply(record, options->settings, err) < 0
               ? -1
               : image_store_commit(&commit, err);
}

void conversion_report_losses(json_object *answer, const struct image_options *options)
{
    char message[128];
    int64_t count;

    if (options->notice && json_get_flag(answer, "dropped_history"))
        options->notice("left out the image's history or labels, which are over 512 KiB");
    if (!options->notice || !json_get_int(answer, "dropped_attributes", 1, INT64_MAX, &count))
        return;
    snprintf(message, sizeof(message),
             "left out %" PRId64 " ACLs or extended attributes of a kind that images cannot hold",
             count);
    options->notice(message);
}
