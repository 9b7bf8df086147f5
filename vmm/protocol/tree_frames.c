/* A tree as frames: the sender, and the receiver that checks all that it is sent. */
#include <string.h>

#include "vmm/protocol/tree.h"

/* Flushing this often shows the peer progress through many small files. */
#define ENTRIES_PER_FLUSH 128

static int send_begin(struct tree_sink *sink, const struct tree_entry *entry, struct error *err)
{
    struct link *link = CONTAINER_OF(sink, struct tree_sender, sink)->link;
    struct entry_header header = {
        .kind = (uint16_t)entry->kind,
        .mode = (uint16_t)entry->mode,
        .mtime_nanoseconds = (uint32_t)entry->mtime.tv_nsec,
        .mtime_seconds = entry->mtime.tv_sec,
        .size = entry->size,
    };
    size_t name_size = strlen(entry->name) + 1;
    size_t target_size = strlen(entry->target) + 1;
    size_t size = sizeof(header) + name_size + target_size;
    char *room = link_reserve(link, size);

    (void)err;
    room = mempcpy(room, &header, sizeof(header));
    room = mempcpy(room, entry->name, name_size);
    memcpy(room, entry->target, target_size);
    link_commit(link, FRAME_ENTRY, 0, size);
    link_extend_timeout(link, 1, 0);
    return 0;
}

static int send_data(struct tree_sink *sink, const void *data, uint64_t size, struct error *err)
{
    struct link *link = CONTAINER_OF(sink, struct tree_sender, sink)->link;

    if (!data)
        return link_send(link, FRAME_HOLE, &size, sizeof(size), err);
    link_extend_timeout(link, 0, size);
    return link_send(link, FRAME_DATA, data, size, err);
}

static int send_end(struct tree_sink *sink, const struct tree_entry *entry, struct error *err)
{
    struct tree_sender *sender = CONTAINER_OF(sink, struct tree_sender, sink);

    if (link_send(sender->link, FRAME_END, NULL, 0, err) < 0)
        return -1;
    bool due = ++sender->entries % ENTRIES_PER_FLUSH == 0 || !*entry->path;
    return due ? link_flush(sender->link, err) : 0;
}

struct tree_sender tree_sender(struct link *link)
{
    return (struct tree_sender){.sink = {send_begin, send_data, send_end}, .link = link};
}

struct receiver {
    struct link *link;
    const struct tree_filter *filter;
    struct tree_sink *sink;
    struct tree_path path;
    char target[PATH_MAX];
};

static int receive_entry(struct receiver *receiver, struct tree_entry *entry, struct error *err);

/* Fills in all but the path. The name still points into the frame. */
static int parse_entry(struct receiver *receiver, const struct frame *frame,
                       struct tree_entry *entry, struct error *err)
{
    struct entry_header header;

    if (frame->type != FRAME_ENTRY)
        return fail_frame(frame, err);
    if (frame->size < sizeof(header) + 2 || frame->data[frame->size - 1] != '\0')
        return fail_protocol(err, "an entry is cut short");
    memcpy(&header, frame->data, sizeof(header));

    const char *name = frame->data + sizeof(header);
    size_t name_size = strlen(name) + 1;
    size_t target_size = frame->size - sizeof(header) - name_size;
    bool is_link = header.kind == ENTRY_SYMLINK || header.kind == ENTRY_HARD_LINK;
    if (header.kind < ENTRY_FILE || header.kind > ENTRY_GIT || header.mode > ACCESSPERMS ||
        header.mtime_nanoseconds >= SECOND || name_size > NAME_MAX + 1 || target_size == 0 ||
        target_size > PATH_MAX || strlen(name + name_size) + 1 != target_size ||
        is_link != (target_size > 1))
        return fail_protocol(err, "an entry is malformed");

    *entry = (struct tree_entry){
        .kind = header.kind,
        .path = receiver->path.text,
        .name = name,
        .target = memcpy(receiver->target, name + name_size, target_size),
        .mode = header.mode,
        .mtime = {header.mtime_seconds, header.mtime_nanoseconds},
        .size = header.size,
    };
    return 0;
}

static int receive_data(struct receiver *receiver, const struct frame *frame, struct error *err)
{
    uint64_t hole;

    if (frame->type == FRAME_DATA && frame->size > 0) {
        link_extend_timeout(receiver->link, 0, frame->size);
        return receiver->sink->data(receiver->sink, frame->data, frame->size, err);
    }
    if (frame->type != FRAME_HOLE)
        return fail_frame(frame, err);
    if (frame_copy(frame, &hole, sizeof(hole), err) < 0)
        return -1;
    if (hole == 0 || hole > INT64_MAX)
        return fail_protocol(err, "a hole has an impossible size");
    return receiver->sink->data(receiver->sink, NULL, hole, err);
}

/* Names must be in ascending order, which rules out empty names and duplicates. */
static int receive_child(struct receiver *receiver, const struct frame *frame,
                         char previous[NAME_MAX + 1], struct error *err)
{
    struct tree_entry entry;

    if (parse_entry(receiver, frame, &entry, err) < 0)
        return -1;
    if (strchr(entry.name, '/') || !strcmp(entry.name, ".") || !strcmp(entry.name, "..") ||
        strcmp(entry.name, previous) <= 0)
        return fail_protocol(err, "a file name is illegal or out of order");
    memcpy(previous, entry.name, strlen(entry.name) + 1);
    entry.name = tree_path_enter(&receiver->path, entry.name, err);
    if (!entry.name)
        return -1;
    if (tree_excludes(receiver->filter, &entry) ||
        (entry.kind == ENTRY_HARD_LINK && receiver->filter->split_links) ||
        (entry.kind == ENTRY_GIT) !=
            (receiver->filter->skip_git && !strcasecmp(entry.name, ".git")))
        return fail_protocol(err, "an entry was not asked for");
    if (receive_entry(receiver, &entry, err) < 0)
        return -1;
    tree_path_leave(&receiver->path);
    return 0;
}

static int receive_entry(struct receiver *receiver, struct tree_entry *entry, struct error *err)
{
    char previous[NAME_MAX + 1] = "";
    struct frame frame;

    link_extend_timeout(receiver->link, 1, 0);
    int status = receiver->sink->begin(receiver->sink, entry, err);
    while (status == 0 && link_receive(receiver->link, &frame, err) == 0) {
        if (frame.type == FRAME_END)
            return receiver->sink->end(receiver->sink, entry, err) < 0 ? -1 : 0;
        if (entry->kind == ENTRY_FILE)
            status = receive_data(receiver, &frame, err);
        else if (entry->kind == ENTRY_FOLDER)
            status = receive_child(receiver, &frame, previous, err);
        else
            status = fail_frame(&frame, err);
    }
    return -1;
}

int tree_receive(struct link *link, const struct tree_filter *filter, struct tree_sink *sink,
                 struct error *err)
{
    struct receiver receiver = {.link = link, .filter = filter, .sink = sink};
    struct tree_entry root;
    struct frame frame;

    if (link_receive(link, &frame, err) < 0 || parse_entry(&receiver, &frame, &root, err) < 0)
        return -1;
    if (*root.name || (root.kind != ENTRY_FILE && root.kind != ENTRY_FOLDER))
        return fail_protocol(err, "the root of a tree is not a file or a folder");
    root.name = "";
    return receive_entry(&receiver, &root, err);
}
