#include "vmm/copy/files.h"

#include <errno.h>
#include <string.h>

#include "vmm/base/fd.h"
#include "vmm/base/json_list.h"
#include "vmm/base/memory.h"
#include "vmm/base/room.h"
#include "vmm/copy/collisions.h"
#include "vmm/copy/inline_tree.h"
#include "vmm/protocol/tree_writer.h"

/* All the copies in one direction get this long, and a second for each COPY_RATE of the disk. */
#define COPY_TIME (300 * SECOND)
#define COPY_RATE (2 * MIB)

/* The size of a tar block. Each frame of a layer is charged at least this, to bound their
 * number. */
#define LAYER_FRAME_MIN 512

/* `paths` is the request's path or, for a layer, the array of paths to omit. Takes ownership. */
static int dial(struct copier *copier, struct link *link, uint32_t type, json_object *paths,
                struct error *err)
{
    SCOPED_JSON json_object *request = json_new_object();

    json_set(request, type == FRAME_LAYER ? "omit" : "path", paths);
    json_set_text(request, "user", copier->user);
    json_set(request, "exclude", json_new_text_array(copier->filter.exclude));
    json_set_flag(request, "split_links", copier->filter.split_links);
    json_set_flag(request, "skip_git", copier->filter.skip_git);
    json_set_flag(request, "quiesce", copier->quiesce);
    json_set_flag(request, "prune", copier->kept != NULL);
    const char *call = type == FRAME_PUT ? "put" : type == FRAME_GET ? "get" : "layer";
    if (copier->connect(copier->context, call, json_text(paths), link, err) < 0 ||
        link_put_request(link, type, 0, request, err) < 0)
        return -1;
    if (!copier->deadline)
        copier->deadline =
            clock_now() + COPY_TIME + (int64_t)(copier->budget.limit / COPY_RATE) * SECOND;
    link->deadline = copier->deadline;
    return 0;
}

static int read_input(const struct copier *copier, const struct copy_path *input,
                      struct tree_sink *sink, struct error *err)
{
    return input->inline_file.is_set ? inline_tree_walk(&input->inline_file, sink, err)
                                     : tree_walk(input->fd, &copier->filter, sink, err);
}

int files_measure(struct copier *copier, const struct copy_path *input, struct manifest *manifest,
                  struct error *err)
{
    struct manifest_recorder recorder = {.manifest = manifest, .budget = &copier->budget};

    return read_input(copier, input, manifest_sink(&recorder), err);
}

static int read_root(const struct frame *answer, struct manifest *manifest, struct error *err)
{
    if (answer->type != FRAME_DONE)
        return fail_frame(answer, err);
    if (answer->size == 0 || answer->size >= PATH_MAX || *answer->data != '/')
        return fail_protocol(err, "a copy's destination is malformed");
    manifest->root = text_copy_n(answer->data, answer->size);
    return 0;
}

int files_put(struct copier *copier, const struct copy_path *input, const char *path,
              struct manifest *manifest, struct error *err)
{
    SCOPED_LINK struct link link = {.fd = -1};
    struct tree_sender sender = tree_sender(&link);
    struct manifest_recorder recorder = {.manifest = manifest,
                                         .budget = &copier->budget,
                                         .next = &sender.sink,
                                         .observer = copier->observer};
    struct frame answer;

    if (dial(copier, &link, FRAME_PUT, json_object_new_string(path), err) < 0 ||
        read_input(copier, input, manifest_sink(&recorder), err) < 0 ||
        link_receive(&link, &answer, err) < 0)
        return -1;
    return read_root(&answer, manifest, err);
}

static int send_kept(struct link *link, const struct buffer *kept, struct error *err)
{
    link_extend_timeout(link, 0, kept->size);
    for (size_t done = 0; done < kept->size; done += FRAME_DATA_MAX) {
        if (link_send(link, FRAME_DATA, kept->data + done, MIN(kept->size - done, FRAME_DATA_MAX),
                      err) < 0)
            return -1;
    }
    return link_send(link, FRAME_DONE, NULL, 0, err);
}

/* Waits for the answer to begin, so that no folder is made for a file that is missing. */
static int await_tree(struct link *link, struct error *err)
{
    struct frame first;

    if (link_receive(link, &first, err) < 0)
        return -1;
    if (first.type != FRAME_ENTRY)
        return fail_frame(&first, err);
    link_unread(link, &first);
    return 0;
}

/* A copy on its way into the host's file system. */
struct host_copy {
    const struct copier *copier;
    const struct copy_path *output;
    struct tree_writer writer;
};

static bool is_other_output(const void *context, const char *path)
{
    const struct host_copy *copy = context;

    return collisions_is_output(copy->copier->earlier, copy->copier->earlier_count, copy->output,
                                path);
}

/* Returns the folder that the writer borrows, to close after tree_writer_finish(). */
static int host_copy_open(struct host_copy *copy, struct skip_list *skipped, struct error *err)
{
    const struct copy_path *output = copy->output;
    struct tree_destination to = {.guarded = true,
                                  .skipped = skipped,
                                  .keep_existing = copy->copier->run_failed && !output->overwrite,
                                  .is_other_output = is_other_output,
                                  .context = copy};

    to.parent = tree_open_parent(output->fd, output->rest, true, &to.name);
    if (to.parent < 0)
        return fail(err, room_ran_out(errno) ? ERROR_DISK_FULL : ERROR_WRITE_FAILED,
                    "cannot make the folder for it: %s", strerror(errno));
    tree_writer_init(&copy->writer, &to);
    return to.parent;
}

int files_get(struct copier *copier, const char *path, const struct copy_path *output,
              const struct manifest *baseline, struct manifest *manifest, struct error *err)
{
    SCOPED_LINK struct link link = {.fd = -1};
    struct manifest_recorder recorder = {.manifest = manifest,
                                         .budget = &copier->budget,
                                         .observer = copier->observer,
                                         .baseline = baseline};
    struct host_copy copy = {copier, .output = output};

    if (output && output->inline_file.is_set) {
        copier->filter.split_links = true;
        recorder.next = output->inline_file.sink;
        recorder.files_only = true;
    }
    if (dial(copier, &link, FRAME_GET, json_object_new_string(path), err) < 0 ||
        (copier->kept && send_kept(&link, copier->kept, err) < 0) || await_tree(&link, err) < 0)
        return -1;
    if (!output || recorder.next)
        return tree_receive(&link, &copier->filter, manifest_sink(&recorder), err);

    SCOPED_FD int parent = host_copy_open(&copy, &manifest->skipped, err);
    if (parent < 0)
        return -1;
    recorder.next = &copy.writer.sink;
    copier->links.output = output;
    recorder.links = &copier->links;
    int status = tree_receive(&link, &copier->filter, manifest_sink(&recorder), err);
    return tree_writer_finish(&copy.writer, status, err);
}

int files_write_from(struct copier *copier, const struct copy_path *output,
                     const struct copy_path *input, struct manifest *manifest, struct error *err)
{
    struct manifest_recorder recorder = {manifest, &copier->budget,
                                         .next = output->inline_file.sink};
    struct host_copy copy = {copier, .output = output};

    if (output->inline_file.is_set)
        return read_input(copier, input, manifest_sink(&recorder), err);
    SCOPED_FD int parent = host_copy_open(&copy, &manifest->skipped, err);
    if (parent < 0)
        return -1;
    recorder.next = &copy.writer.sink;
    const int status = read_input(copier, input, manifest_sink(&recorder), err);
    return tree_writer_finish(&copy.writer, status, err);
}

int files_write(struct copier *copier, const struct copy_path *output, const char *data,
                size_t size, struct error *err)
{
    const struct copy_path file = {.inline_file = {true, data, size, .mode = 0644}};
    SCOPED_MANIFEST struct manifest unused = {0};

    return files_write_from(copier, output, &file, &unused, err);
}

int files_get_layer(struct copier *copier, int fd, json_object *omit, struct error *err)
{
    SCOPED_LINK struct link link = {.fd = -1};
    struct frame frame;
    uint64_t written = 0;

    if (dial(copier, &link, FRAME_LAYER, json_object_get(omit), err) < 0)
        return -1;
    while (link_receive(&link, &frame, err) == 0) {
        if (frame.type != FRAME_DATA)
            return frame.type == FRAME_DONE ? 0 : fail_frame(&frame, err);
        if (copy_budget_spend(&copier->budget, MAX(frame.size, LAYER_FRAME_MIN), err) < 0)
            return -1;
        if (room_check(fd, written, frame.size) < 0 || fd_write_all(fd, frame.data, frame.size) < 0)
            return fail_state_write(err, "cannot write to the image store");
        written += frame.size;
        /* Allow for the worst case: a frame of nothing but headers and small files. */
        link_extend_timeout(&link, frame.size / (4 * LAYER_FRAME_MIN), frame.size);
    }
    return -1;
}
