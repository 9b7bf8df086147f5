#include "vmm/supervisor/session_file.h"

#include <errno.h>
#include <poll.h>
#include <string.h>
#include <sys/stat.h>

#include "vmm/protocol/guest_text.h"
#include "vmm/supervisor/session_state.h"

#define EARLIEST_SECOND INT64_C(-62135596800)
#define LATEST_SECOND INT64_C(253402300799)
/* Two paths and a block of metadata, with every byte escaped. */
#define ITEM_SIZE_MAX (128 * KIB)

struct session_file {
    struct session *session;
    struct link link;
    bool is_watch;
    bool is_write;
    json_object *item; /* holds the text of the last one */

    /* For a read or a write. Guarded by the session's lock. */
    const char *direction; /* NULL for other calls, and once it is on record */
    char *path;
    struct stream_digest content;
    uint64_t size_max;
    struct session_file *next;
};

static int record_transfer(struct session_file *file, bool complete, struct error *err)
{
    if (!file->direction)
        return 0;
    json_object *details = json_new_object();
    json_object *files = json_new_array();
    json_object *entry = stream_digest_end(&file->content);

    json_set_path(entry, "path", file->path, "");
    json_append(files, entry);
    json_set_text(details, "direction", TAKE(file->direction));
    json_set(details, "files", files);
    json_set_flag(details, "complete", complete);
    return audit_context_write(&file->session->sandbox->audit, "files", details, err);
}

int session_files_end(struct session *session, struct error *err)
{
    int status = 0;

    for (struct session_file *each = session->files; each; each = each->next)
        status |= record_transfer(each, false, err);
    return status;
}

/* Returns -1. If the session has ended, that replaces `err`, since it is why the connection
 * broke. */
static int fail_call(struct session_file *file, struct error *err)
{
    HOLD(&file->session->lock);

    (void)!session_check_open(file->session, err);
    return -1;
}

static int await_slot(struct session *session, bool is_watch, struct error *err)
{
    const int64_t deadline = clock_now() + SESSION_ANSWER_TIMEOUT;
    const size_t limit = ((size_t[]){SESSION_CALLS_MAX, SESSION_WATCHES_MAX})[is_watch];

    while (session_check_open(session, err) == 0) {
        if (session->file_counts[is_watch] < limit)
            return 0;
        if (is_watch || !session_wait(session, deadline))
            return fail(err, ERROR_OVERLOADED, "the session already has %zu %s", limit,
                        is_watch ? "watchers" : "file calls under way");
    }
    return -1;
}

static int dial(struct session_file *file, const char *call, const char *user, json_object *request,
                struct error *err)
{
    struct session *session = file->session;
    json_object *details = json_new_object();
    const char *destination = json_get_text(request, "destination");

    json_set_text(details, "call", call);
    json_set_path(details, "path", file->path, "");
    if (destination)
        json_set_path(details, "destination", destination, "");
    json_set_text(details, "user", user);
    if (audit_context_write(&session->sandbox->audit, "file_call", details, err) < 0)
        return -1;
    json_set_text(request, "call", call);
    json_set_text(request, "path", file->path);
    session_set_user(session, request, user);
    return guest_dial(&session->sandbox->guest, &file->link, FRAME_FILE, request, err);
}

static int begin(struct session_file *file, const char *call, const char *user,
                 json_object *request, struct error *err)
{
    struct session *session = file->session;
    HOLD(&session->lock);

    if (await_slot(session, file->is_watch, err) < 0 || session_admit(session, err) < 0 ||
        dial(file, call, user, request, err) < 0)
        return -1;
    stream_digest_begin(&file->content, false);
    file->direction = !strcmp(call, "read") ? "out" : file->is_write ? "in" : NULL;
    file->size_max = MAX(session->facts.vm_size.disk, session->facts.vm_size.memory);
    file->link.timeout_left = SESSION_ANSWER_TIMEOUT;
    file->next = session->files;
    session->files = file;
    session->file_counts[file->is_watch]++;
    return 0;
}

/* Waits until the watch is in place. Changes reported before the first PONG predate the call's
 * return, and are dropped. */
static int await_watch(struct session_file *file, struct error *err)
{
    const int64_t deadline = clock_now() + SESSION_ANSWER_TIMEOUT;
    struct session_item ignored;
    int found = session_file_sync(file, err) < 0 ? -1 : 1;

    while (found > 0 && clock_now() < deadline)
        found = session_file_next(file, &ignored, err);
    return found > 0 ? fail_unresponsive(err) : found;
}

struct session_file *session_file_open(struct session *session, const char *call, const char *path,
                                       const char *user, json_object *arguments, struct error *err)
{
    SCOPED_JSON json_object *request = arguments ? arguments : json_new_object();
    const char *destination = json_get_text(request, "destination");

    if (strlen(path) >= PATH_MAX || (destination && strlen(destination) >= PATH_MAX)) {
        error_set(err, ERROR_BAD_PATH, "a path is over %d bytes long", PATH_MAX - 1);
        return NULL;
    }
    SCOPED_SESSION_FILE struct session_file *file = malloc(sizeof(*file));
    if (file)
        *file = (struct session_file){session,
                                      {.fd = -1},
                                      !strcmp(call, "watch"),
                                      !strcmp(call, "write"),
                                      .path = strdup(path)};
    if (!file || !file->path) {
        (void)fail_memory(err);
        return NULL;
    }
    if (begin(file, call, user, request, err) < 0 || (file->is_watch && await_watch(file, err) < 0))
        return NULL;
    return TAKE(file);
}

void session_file_close(struct session_file **file)
{
    struct error failure;

    if (!*file)
        return;
    struct session *session = (*file)->session;
    HOLD(&session->lock);
    struct session_file **slot = &session->files;
    while (*slot && *slot != *file)
        slot = &(*slot)->next;
    if (*slot) {
        *slot = (*file)->next;
        session->file_counts[(*file)->is_watch]--;
        pthread_cond_broadcast(&session->changed);
    }
    /* A failure is ignored: the call is already recorded, and a log that stays broken fails the
     * next call. */
    record_transfer(*file, false, &failure);
    link_close(&(*file)->link);
    json_release(&(*file)->item);
    free((*file)->path);
    free(TAKE(*file));
}

/* Makes a member valid UTF-8, in place. NULL if it is not a string. */
static const char *clean_text(json_object *object, const char *key)
{
    const char *text = json_get_text(object, key);

    if (text)
        json_set(object, key, json_new_valid_text(text, strlen(text)));
    return json_get_text(object, key);
}

static json_object *clean_metadata(json_object *entry)
{
    json_object *claimed = json_get(entry, "metadata", json_type_object);
    json_object *clean = json_new_object();

    if (claimed) {
        json_object_object_foreach (claimed, key, value) {
            SCOPED_JSON json_object *name = json_new_valid_text(key, strlen(key));
            const char *text = json_text(value);
            if (text)
                json_set(clean, json_text(name), json_new_valid_text(text, strlen(text)));
        }
    }
    json_set(entry, "metadata", clean);
    return clean;
}

static int read_entry(json_object *claim, struct session_entry *entry, struct error *err)
{
    int64_t mode;

    *entry = (struct session_entry){.path = clean_text(claim, "path"),
                                    .owner = clean_text(claim, "owner"),
                                    .group = clean_text(claim, "group"),
                                    .target = clean_text(claim, "target"),
                                    .is_folder = json_get_flag(claim, "is_folder")};
    if (!entry->path || !entry->owner || !entry->group ||
        !json_get_int(claim, "mode", 0, S_IFMT | ALLPERMS, &mode) ||
        !json_get_int(claim, "size", 0, INT64_MAX, &entry->size) ||
        !json_get_int(claim, "seconds", INT64_MIN, INT64_MAX, &entry->seconds) ||
        !json_get_int(claim, "nanoseconds", 0, SECOND - 1, &entry->nanoseconds))
        return fail_protocol(err, "an entry is malformed");
    entry->mode = (mode_t)mode;
    entry->seconds = MIN(MAX(entry->seconds, EARLIEST_SECOND), LATEST_SECOND);
    entry->metadata = clean_metadata(claim);
    return 0;
}

static int read_item(struct session_file *file, const struct frame *frame,
                     struct session_item *item, struct error *err)
{
    static const char *const changes[] = {"create", "write", "remove", "rename", "chmod"};

    if (frame->type != FRAME_ITEM || frame->size > ITEM_SIZE_MAX)
        return fail_frame(frame, err);
    json_release(&file->item);
    file->item = frame_json(frame, err);
    if (!file->item)
        return -1;
    json_object *entry =
        file->is_watch ? json_get(file->item, "entry", json_type_object) : file->item;
    const char *change = json_get_text(file->item, "change");
    *item = (struct session_item){.has_entry = entry, .name = clean_text(file->item, "name")};
    for (size_t i = 0; change && i < ARRAY_LEN(changes); i++) {
        if (!strcmp(change, changes[i]))
            item->change = changes[i];
    }
    if (file->is_watch && (!item->name || !item->change))
        return fail_protocol(err, "a change is malformed");
    return entry ? read_entry(entry, &item->entry, err) : 0;
}

/* Returns 1 with a frame, or 0 for the final one: DONE, or in a watch PONG. */
static int receive(struct session_file *file, struct frame *frame, struct error *err)
{
    if (link_receive(&file->link, frame, err) < 0)
        return fail_call(file, err);
    if (frame->type != (file->is_watch ? FRAME_PONG : FRAME_DONE)) {
        link_extend_timeout(&file->link, frame->type == FRAME_ITEM, frame->size);
        return 1;
    }
    HOLD(&file->session->lock);
    return session_check_open(file->session, err) < 0 ? -1 : record_transfer(file, true, err);
}

int session_file_next(struct session_file *file, struct session_item *item, struct error *err)
{
    struct frame frame;
    int found = receive(file, &frame, err);

    return found > 0 && read_item(file, &frame, item, err) < 0 ? -1 : found;
}

int session_file_finish(struct session_file *file, struct session_entry *entry, struct error *err)
{
    struct session_item item;
    struct frame frame;

    if (file->is_write && link_put(&file->link, FRAME_DONE, 0, NULL, 0, err) < 0)
        return -1;
    int found = entry ? session_file_next(file, &item, err) : 1;
    if (found <= 0)
        return found < 0 ? -1 : fail_protocol(err, "an entry is missing");
    if (entry)
        *entry = item.entry;
    found = receive(file, &frame, err);
    return found > 0 ? fail_frame(&frame, err) : found;
}

static int hash_content(struct session_file *file, const void *data, size_t size, struct error *err)
{
    HOLD(&file->session->lock);

    if (session_check_open(file->session, err) < 0)
        return -1;
    if (file->is_write && size > file->size_max - file->content.size)
        return fail(err, ERROR_DISK_FULL, "%.700s is larger than the session's disk", file->path);
    stream_digest_add(&file->content, data, size);
    return 0;
}

ssize_t session_file_read(struct session_file *file, const char **data, struct error *err)
{
    struct frame frame;
    int found = receive(file, &frame, err);

    if (found <= 0)
        return found;
    if (frame.type != FRAME_DATA || frame.size == 0)
        return fail_frame(&frame, err);
    *data = frame.data;
    return hash_content(file, frame.data, frame.size, err) < 0 ? -1 : (ssize_t)frame.size;
}

int session_file_write(struct session_file *file, const void *data, size_t size, struct error *err)
{
    struct frame early;

    if (hash_content(file, data, size, err) < 0)
        return -1;
    if (link_send(&file->link, FRAME_DATA, data, size, err) < 0 || link_read(&file->link, err) < 0)
        return fail_call(file, err);
    link_extend_timeout(&file->link, 0, size);
    int found = link_next(&file->link, &early, err);
    return found > 0 ? fail_frame(&early, err) : found;
}

int session_file_await(struct session_file *file, int cancel, int64_t deadline, struct error *err)
{
    struct pollfd waits[] = {{file->link.fd, POLLIN, 0}, {cancel, POLLIN, 0}};

    file->link.timeout_left = SESSION_ANSWER_TIMEOUT;
    if (fifo_size(&file->link.in) > 0)
        return 1;
    if (TEMP_FAILURE_RETRY(poll(waits, ARRAY_LEN(waits), clock_poll_timeout(deadline))) < 0)
        return fail_errno(err, "cannot wait for changes");
    return waits[1].revents ? fail_interrupted(err) : waits[0].revents != 0;
}

int session_file_sync(struct session_file *file, struct error *err)
{
    file->link.timeout_left = SESSION_ANSWER_TIMEOUT;
    return link_put(&file->link, FRAME_PING, 0, NULL, 0, err);
}
