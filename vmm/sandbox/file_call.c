#include "vmm/sandbox/file_call.h"

#include <errno.h>
#include <limits.h>
#include <poll.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#define EARLIEST_SECOND INT64_C(-62135596800)
#define LATEST_SECOND INT64_C(253402300799)
/* Room for any item, and for a frame of data. */
#define ANSWER_FRAME_MAX MAX(1 * MIB, FRAME_DATA_MAX)
/* The supervisor may wait for the call's turn and then for the guest, and says which one failed. */
#define ANSWER_TIMEOUT (3 * GUEST_ANSWER_TIMEOUT)

static int fail_malformed(struct error *err)
{
    (void)fail_protocol(err, "a frame is malformed, or out of place");
    return control_fail_link(err);
}

/* Returns 1 with a frame, or 0 for the final one: DONE, or in a watch PONG. */
static int receive(struct file_call *file, struct frame *frame, struct error *err)
{
    if (control_receive(&file->link, frame, err) < 0)
        return -1;
    link_extend_timeout(&file->link, frame->type == FRAME_ITEM, frame->size);
    return frame->type != (file->is_watch ? FRAME_PONG : FRAME_DONE);
}

static int receive_last(struct file_call *file, struct error *err)
{
    struct frame frame;
    const int found = receive(file, &frame, err);

    return found > 0 ? fail_malformed(err) : found;
}

int file_call_open(struct file_call *file, const struct sandbox_client *client, const char *call,
                   const char *path, const char *user, json_object *arguments, struct error *err)
{
    const char *destination = json_get_text(arguments, "destination");
    SCOPED_JSON json_object *request = json_new_object();

    *file = (struct file_call){
        {.fd = -1}, .is_watch = !strcmp(call, "watch"), .is_write = !strcmp(call, "write")};
    json_set(request, "arguments", arguments);
    if (strlen(path) >= PATH_MAX || (destination && strlen(destination) >= PATH_MAX))
        return fail(err, ERROR_BAD_PATH, "a path is over %d bytes long", PATH_MAX - 1);
    json_set_text(request, "call", call);
    json_set_text(request, "path", path);
    json_set_text(request, "user", user);
    if (client_dial(client, &file->link, "file", TAKE(request), err) < 0)
        return -1;
    file->link.frame_max = ANSWER_FRAME_MAX;
    file->link.timeout_left = ANSWER_TIMEOUT;
    control_send_queued(&file->link);
    return file->is_watch ? receive_last(file, err) : 0;
}

void file_call_close(struct file_call *file)
{
    link_close(&file->link);
    json_release(&file->item);
}

static int read_entry(json_object *claim, struct file_entry *entry, struct error *err)
{
    int64_t mode;

    *entry = (struct file_entry){.path = json_get_text(claim, "path"),
                                 .owner = json_get_text(claim, "owner"),
                                 .group = json_get_text(claim, "group"),
                                 .target = json_get_text(claim, "target"),
                                 .is_folder = json_get_flag(claim, "is_folder"),
                                 .metadata = json_get(claim, "metadata", json_type_object)};
    if (!entry->path || !entry->owner || !entry->group ||
        !json_get_int(claim, "mode", 0, S_IFMT | ALLPERMS, &mode) ||
        !json_get_int(claim, "size", 0, INT64_MAX, &entry->size) ||
        !json_get_int(claim, "seconds", INT64_MIN, INT64_MAX, &entry->seconds) ||
        !json_get_int(claim, "nanoseconds", 0, SECOND - 1, &entry->nanoseconds))
        return fail_malformed(err);
    entry->mode = (mode_t)mode;
    entry->seconds = MIN(MAX(entry->seconds, EARLIEST_SECOND), LATEST_SECOND);
    return 0;
}

static int read_item(struct file_call *file, const struct frame *frame, struct file_item *item,
                     struct error *err)
{
    json_release(&file->item);
    file->item = frame->type == FRAME_ITEM ? frame_json(frame, err) : NULL;
    json_object *entry =
        file->is_watch ? json_get(file->item, "entry", json_type_object) : file->item;

    *item = (struct file_item){.has_entry = entry,
                               .name = json_get_text(file->item, "name"),
                               .change = json_get_text(file->item, "change")};
    if (!file->item || (file->is_watch && (!item->name || !item->change)))
        return fail_malformed(err);
    return entry ? read_entry(entry, &item->entry, err) : 0;
}

int file_call_next(struct file_call *file, struct file_item *item, struct error *err)
{
    struct frame frame;
    const int found = receive(file, &frame, err);

    return found > 0 && read_item(file, &frame, item, err) < 0 ? -1 : found;
}

int file_call_finish(struct file_call *file, struct file_entry *entry, struct error *err)
{
    struct file_item item;

    if (file->is_write)
        link_put(&file->link, FRAME_DONE, 0, NULL, 0);
    const int found = entry ? file_call_next(file, &item, err) : 1;
    if (found <= 0)
        return found < 0 ? -1 : fail_malformed(err);
    if (entry)
        *entry = item.entry;
    return receive_last(file, err);
}

ssize_t file_call_read(struct file_call *file, const char **data, struct error *err)
{
    struct frame frame;
    const int found = receive(file, &frame, err);

    if (found <= 0)
        return found;
    if (frame.type != FRAME_DATA || frame.size == 0)
        return fail_malformed(err);
    *data = frame.data;
    return (ssize_t)frame.size;
}

/* Whatever arrives before a write has ended is the reason why it failed. */
int file_call_write(struct file_call *file, const void *data, size_t size, struct error *err)
{
    struct link *link = &file->link;
    struct frame frame;
    const bool sent = link_send(link, FRAME_DATA, data, size, err) == 0;

    if (!sent && err->code != ERROR_GUEST_LOST)
        return control_fail_link(err);
    link_extend_timeout(link, 0, size);
    if (sent && link_read(link, err) == 0 && fifo_size(&link->in) == 0)
        return 0;
    fifo_drop(&link->out, fifo_size(&link->out));
    return control_receive(link, &frame, err) < 0 ? -1 : fail_malformed(err);
}

int file_call_await(struct file_call *file, int64_t deadline, struct error *err)
{
    struct pollfd waits[] = {{file->link.fd, POLLIN, 0}, {file->link.cancel, POLLIN, 0}};

    file->link.timeout_left = ANSWER_TIMEOUT;
    if (fifo_size(&file->link.in) > 0)
        return 1;
    if (TEMP_FAILURE_RETRY(poll(waits, ARRAY_LEN(waits), clock_poll_timeout(deadline))) < 0)
        return fail_errno(err, "cannot wait for changes");
    return waits[1].revents ? fail_interrupted(err) : waits[0].revents != 0;
}

void file_call_sync(struct file_call *file)
{
    file->link.timeout_left = ANSWER_TIMEOUT;
    link_put(&file->link, FRAME_PING, 0, NULL, 0);
}
