#include "vmm/supervisor/file_relay.h"

#include <string.h>
#include <sys/stat.h>

#include "vmm/base/json_list.h"
#include "vmm/base/memory.h"
#include "vmm/protocol/guest_text.h"
#include "vmm/sandbox/command.h"
#include "vmm/sandbox/volume_mounts.h"
#include "vmm/supervisor/command.h"

/* The years 1 to 9999. */
#define EARLIEST_SECOND INT64_C(-62135596800)
#define LATEST_SECOND INT64_C(253402300799)
/* Two paths and a block of metadata, with every byte escaped. */
#define ITEM_SIZE_MAX (128 * KIB)

struct file_relay {
    struct link guest;
    short revents;
    bool is_watch;
    bool in_place; /* a watch has had its first PONG; changes before that predate it */
    bool is_read;
    bool is_write;
    bool owes_entry; /* the call is answered by an entry, which has not come yet */
    bool all_sent;   /* of a write */
    bool recorded;
    char *path;
    struct stream_digest content;
};

static int record_transfer(struct supervisor *s, struct file_relay *relay, bool complete,
                           struct error *err)
{
    if (relay->recorded || (!relay->is_read && !relay->is_write))
        return 0;
    json_object *details = json_new_object();
    json_object *files = json_new_array();
    json_object *entry = stream_digest_end(&relay->content);

    relay->recorded = true;
    json_set_path(entry, "path", relay->path, "");
    json_append(files, entry);
    json_set_text(details, "direction", relay->is_write ? "in" : "out");
    json_set(details, "files", files);
    json_set_flag(details, "complete", complete);
    return recorder_record(&s->recorder, "files", details, err);
}

/* Returns OPERATION_DONE if there is room for another call of this kind. */
static int find_room(struct supervisor *s, const struct connection *c, bool is_watch,
                     struct error *err)
{
    const size_t limit = ((size_t[]){CONTROL_FILE_CALLS_MAX, CONTROL_WATCHES_MAX})[is_watch];
    const int64_t deadline = c->opened_at + GUEST_ANSWER_TIMEOUT;
    size_t count = 0;

    for (const struct connection *each = s->connections; each; each = each->next)
        count += each->relay && each->relay->is_watch == is_watch;
    if (count < limit)
        return OPERATION_DONE;
    if (is_watch || clock_now() >= deadline)
        return fail(err, ERROR_OVERLOADED, "the session already has %zu %s", limit,
                    is_watch ? "watchers" : "file calls under way");
    supervisor_wake_at(s, deadline);
    return OPERATION_LATER;
}

int file_call_admit(struct supervisor *s, json_object *request, struct error *err)
{
    const char *path = json_get_text(request, "path");
    const char *destination = json_get_text(spec_part(request, "arguments"), "destination");

    if (recorder_admit(s, err) < 0)
        return -1;
    json_object *details = json_new_object();
    json_set_text(details, "call", json_get_text(request, "call"));
    json_set_path(details, "path", path ? path : "", "");
    if (destination)
        json_set_path(details, "destination", destination, "");
    json_set_text(details, "user", json_get_text(request, "user"));
    return recorder_record_for(&s->recorder, request, "file_call", details, err);
}

static int resolve_path(const struct supervisor *s, json_object *call, const char *key,
                        struct error *err)
{
    const char *given = json_get_text(call, key);
    char path[PATH_MAX];

    if (!given)
        return 0;
    if (login_path_resolve(json_get_text(s->spec, "workdir"), given, path, err) < 0)
        return -1;
    json_set_text(call, key, path);
    return 0;
}

static json_object *request_for_agent(const struct supervisor *s, json_object *request,
                                      struct error *err)
{
    json_object *arguments = spec_part(request, "arguments");
    SCOPED_JSON json_object *call = arguments ? json_copy(arguments) : json_new_object();
    const char *user = json_get_text(request, "user");

    user = user ? user : json_get_text(s->spec, "user");
    json_set_text(call, "call", json_get_text(request, "call"));
    json_set_text(call, "path", json_get_text(request, "path"));
    json_set_text(call, "user", user ? user : LOGIN_USER);
    json_set_flag(call, "user_optional", !user);
    if (resolve_path(s, call, "path", err) < 0 || resolve_path(s, call, "destination", err) < 0)
        return NULL;
    return TAKE(call);
}

int file_relay_start(struct supervisor *s, struct connection *c, struct error *err)
{
    static const char *const with_entry[] = {"stat", "make_folder", "move", "read", "write", NULL};
    const char *call = json_get_text(c->request, "call");
    const char *path = json_get_text(c->request, "path");
    const char *destination = json_get_text(spec_part(c->request, "arguments"), "destination");

    if (!call || !path || !s->detached)
        return fail(err, ERROR_BAD_REQUEST, "a file call needs \"call\", \"path\" and a session");
    if (strlen(path) >= PATH_MAX || (destination && strlen(destination) >= PATH_MAX))
        return fail(err, ERROR_BAD_PATH, "a path is over %d bytes long", PATH_MAX - 1);
    const bool is_watch = !strcmp(call, "watch");
    const int room = find_room(s, c, is_watch, err);
    if (room != OPERATION_DONE)
        return room;
    if (file_call_admit(s, c->request, err) < 0)
        return -1;

    SCOPED_JSON json_object *request = request_for_agent(s, c->request, err);
    if (!request)
        return -1;
    struct file_relay *relay = c->relay = memory_new(1, sizeof(*relay));
    *relay = (struct file_relay){.guest.fd = -1,
                                 .is_watch = is_watch,
                                 .is_read = !strcmp(call, "read"),
                                 .is_write = !strcmp(call, "write"),
                                 .owes_entry = text_list_has(with_entry, call),
                                 .path = text_copy(path)};
    stream_digest_begin(&relay->content, false);
    if (guest_dial(&s->guest, &relay->guest, FRAME_FILE, request, err) < 0)
        return -1;
    if (is_watch)
        link_put(&relay->guest, FRAME_PING, 0, NULL, 0);
    return OPERATION_DONE;
}

int file_relay_take(struct supervisor *s, struct connection *c, const struct frame *frame,
                    struct error *err)
{
    struct file_relay *relay = c->relay;
    const bool is_data = relay->is_write && frame->type == FRAME_DATA;
    const uint64_t size_max = MAX(s->vm_size.disk, s->vm_size.memory) + volume_mounts_size(s->spec);

    if (frame->size > FRAME_DATA_MAX ||
        !(is_data || (relay->is_write && frame->type == FRAME_DONE) ||
          (relay->is_watch && frame->type == FRAME_PING)))
        return fail(err, ERROR_BAD_REQUEST, "a frame is out of place");
    if (fifo_size(&relay->guest.out) >= FRAME_DATA_MAX)
        return OPERATION_LATER;
    if (is_data && frame->size > size_max - relay->content.size)
        return fail(err, ERROR_DISK_FULL, "%.700s is larger than the session's disk", relay->path);
    relay->all_sent |= frame->type == FRAME_DONE;
    if (is_data)
        stream_digest_add(&relay->content, frame->data, frame->size);
    link_put(&relay->guest, frame->type, 0, frame->data, is_data ? frame->size : 0);
    return OPERATION_DONE;
}

/* Copies a member as valid UTF-8. Returns false if it is not a string. */
static bool copy_text(json_object *to, json_object *from, const char *key)
{
    const char *text = json_get_text(from, key);

    if (text)
        json_set(to, key, json_new_valid_text(text, strlen(text)));
    return text;
}

static bool copy_number(json_object *to, json_object *from, const char *key, int64_t max)
{
    int64_t value;

    if (!json_get_int(from, key, 0, max, &value))
        return false;
    json_set_int(to, key, value);
    return true;
}

static json_object *clean_metadata(json_object *claimed)
{
    json_object *clean = json_new_object();

    if (!claimed)
        return clean;
    json_object_object_foreach (claimed, key, value) {
        SCOPED_JSON json_object *name = json_new_valid_text(key, strlen(key));
        const char *text = json_text(value);
        if (text)
            json_set(clean, json_text(name), json_new_valid_text(text, strlen(text)));
    }
    return clean;
}

/* These build a new object, so that nothing reaches a client that was not checked. */
static json_object *clean_entry(json_object *claim, struct error *err)
{
    SCOPED_JSON json_object *entry = json_new_object();
    int64_t seconds;

    if (!copy_text(entry, claim, "path") || !copy_text(entry, claim, "owner") ||
        !copy_text(entry, claim, "group") ||
        !copy_number(entry, claim, "mode", S_IFMT | ALLPERMS) ||
        !copy_number(entry, claim, "size", INT64_MAX) ||
        !copy_number(entry, claim, "nanoseconds", SECOND - 1) ||
        !json_get_int(claim, "seconds", INT64_MIN, INT64_MAX, &seconds)) {
        (void)fail_protocol(err, "an entry is malformed");
        return NULL;
    }
    copy_text(entry, claim, "target");
    json_set_int(entry, "seconds", MIN(MAX(seconds, EARLIEST_SECOND), LATEST_SECOND));
    json_set_flag(entry, "is_folder", json_get_flag(claim, "is_folder"));
    json_set(entry, "metadata", clean_metadata(spec_part(claim, "metadata")));
    return TAKE(entry);
}

static json_object *clean_change(json_object *claim, struct error *err)
{
    static const char *const kinds[] = {"create", "write", "remove", "rename", "chmod", NULL};
    SCOPED_JSON json_object *change = json_new_object();
    json_object *entry = spec_part(claim, "entry");

    if (!copy_text(change, claim, "name") || !copy_text(change, claim, "change") ||
        !text_list_has(kinds, json_get_text(change, "change"))) {
        (void)fail_protocol(err, "a change is malformed");
        return NULL;
    }
    if (entry && !(entry = clean_entry(entry, err)))
        return NULL;
    json_set(change, "entry", entry);
    return TAKE(change);
}

static int pass_item(struct connection *c, const struct frame *frame, struct error *err)
{
    const struct file_relay *relay = c->relay;
    SCOPED_JSON json_object *claim = frame_json(frame, err);
    SCOPED_JSON json_object *item =
        !claim ? NULL : (relay->is_watch ? clean_change : clean_entry)(claim, err);

    if (!item)
        return -1;
    return relay->is_watch && !relay->in_place ? 0
                                               : control_put(&c->link, FRAME_ITEM, TAKE(item), err);
}

static int pass_frame(struct supervisor *s, struct connection *c, const struct frame *frame,
                      struct error *err)
{
    struct file_relay *relay = c->relay;

    if (frame->type == FRAME_ITEM && frame->size <= ITEM_SIZE_MAX) {
        relay->owes_entry = false;
        return pass_item(c, frame, err);
    }
    if (relay->owes_entry)
        return fail_frame(frame, err);
    if (frame->type == FRAME_DATA && relay->is_read && frame->size > 0) {
        stream_digest_add(&relay->content, frame->data, frame->size);
        link_put(&c->link, FRAME_DATA, 0, frame->data, frame->size);
        return 0;
    }
    if (frame->type == FRAME_PONG && relay->is_watch) {
        relay->in_place = true;
        link_put(&c->link, FRAME_PONG, 0, NULL, 0);
        return 0;
    }
    if (frame->type != FRAME_DONE || relay->is_watch || (relay->is_write && !relay->all_sent))
        return fail_frame(frame, err);
    return record_transfer(s, relay, true, err) < 0 ? -1
                                                    : connection_finish(s, c, FRAME_DONE, NULL);
}

int file_relay_advance(struct supervisor *s, struct connection *c, struct error *err)
{
    struct frame frame;
    int found = 0;

    if (c->relay->revents & ~POLLOUT && link_read(&c->relay->guest, err) < 0)
        return -1;
    c->relay->revents = 0;
    while (c->relay && (found = link_next(&c->relay->guest, &frame, err)) > 0) {
        if (pass_frame(s, c, &frame, err) < 0)
            return -1;
    }
    return MIN(found, 0);
}

/* The guest is not read while the client is behind. */
void file_relay_watch(struct supervisor *s, struct connection *c)
{
    struct file_relay *relay = c->relay;
    const short events = control_send_queued(&relay->guest).events;

    if (c->stalled && fifo_size(&relay->guest.out) < FRAME_DATA_MAX &&
        fifo_size(&c->link.out) < FRAME_DATA_MAX)
        supervisor_wake_at(s, 0);
    supervisor_watch(s, fifo_size(&c->link.out) < FRAME_DATA_MAX ? relay->guest.fd : -1, events,
                     &relay->revents);
}

/* A failure to record is ignored: the call is already in the log, and a log that stays broken fails
 * the next call. */
void file_relay_release(struct supervisor *s, struct connection *c)
{
    SCOPED_FREE struct file_relay *relay = TAKE(c->relay);
    struct error ignored;

    if (!relay)
        return;
    (void)!record_transfer(s, relay, false, &ignored);
    link_close(&relay->guest);
    free(relay->path);
}
