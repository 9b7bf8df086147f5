/* E2B's calls on a volume's files, each of which becomes a FRAME_VOLUME_FILE. */
#include <string.h>
#include <sys/stat.h>

#include "vmm/base/calendar.h"
#include "vmm/base/memory.h"
#include "vmm/base/pathname.h"
#include "vmm/server/api/e2b/members.h"
#include "vmm/server/api/e2b/volumes.h"
#include "vmm/server/volumes.h"

#define BODY_MAX (16 * KIB)
#define PIECE_SIZE (64 * KIB)
#define LISTED_MAX 100000
#define DEPTH_MAX 256
/* About what an entry takes in memory, besides its paths. */
#define ENTRY_SIZE (2 * KIB)

static const struct kind {
    const char *method;
    const char *noun;
    const char *call;
    unsigned status;
} kinds[] = {
    {"GET", "path", "stat", 200},        {"PATCH", "path", "change", 200},
    {"DELETE", "path", "remove", 204},   {"GET", "dir", "list", 200},
    {"POST", "dir", "make_folder", 201}, {"GET", "file", "read", 200},
    {"PUT", "file", "write", 201},
};

struct content_call {
    const struct kind *kind;
    const struct volume *volume;
    json_object *entries;
};

static bool is(const struct content_call *content, const char *call)
{
    return !strcmp(content->kind->call, call);
}

static bool copy_number(json_object *to, json_object *from, const char *key, int64_t max)
{
    int64_t value = 0;
    const bool valid = json_get_int(from, key, 0, max, &value);

    json_set_int(to, key, value);
    return valid;
}

static void copy_time(json_object *to, json_object *from, const char *key)
{
    const int64_t time = json_object_get_int64(json_get(from, key, json_type_int));

    json_set_text(to, key,
                  calendar_format(MIN(MAX(time, 0), INT64_MAX / MILLISECOND) * MILLISECOND).text);
}

/* Builds a new object, so that nothing reaches the client that was not checked. */
static int add_entry(const struct http_call *call, struct content_call *content,
                     const struct frame *frame, struct error *err)
{
    SCOPED_JSON json_object *claim = frame_json(frame, err);
    const char *path = json_get_text(claim, "path");
    json_object *entry = json_new_object();
    int64_t mode;

    json_append(content->entries, entry);
    if (json_length(content->entries) > LISTED_MAX)
        return fail(err, ERROR_TOO_LARGE, "there are over %d entries: list less", LISTED_MAX);
    if (!path || !json_get_int(claim, "mode", 0, S_IFMT | ALLPERMS, &mode) ||
        !copy_number(entry, claim, "size", INT64_MAX) ||
        !copy_number(entry, claim, "uid", UINT32_MAX) ||
        !copy_number(entry, claim, "gid", UINT32_MAX))
        return fail_protocol(err, "an entry is malformed");
    json_set_text(entry, "name", *pathname_last(path) ? pathname_last(path) : "/");
    json_set_text(entry, "path", path);
    json_set_text(entry, "type",
                  S_ISREG(mode)   ? "file"
                  : S_ISDIR(mode) ? "directory"
                  : S_ISLNK(mode) ? "symlink"
                                  : "unknown");
    json_set_int(entry, "mode", mode & ALLPERMS);
    if (json_get_text(claim, "target"))
        json_set_text(entry, "target", json_get_text(claim, "target"));
    copy_time(entry, claim, "atime");
    copy_time(entry, claim, "mtime");
    copy_time(entry, claim, "ctime");
    return exchange_hold(call->x, ENTRY_SIZE + 4 * frame->size, err);
}

/* Whatever the agent says before the end is the reason why it failed. */
static int send_content(const struct http_call *call, const struct volume *volume,
                        struct link *agent, struct error *err)
{
    SCOPED_FREE char *piece = memory_new(PIECE_SIZE, 1);
    ssize_t size;

    while ((size = exchange_read(call->x, piece, PIECE_SIZE, err)) > 0) {
        link_extend_timeout(agent, 0, (size_t)size);
        if (volumes_check_grant(call, volume, true, err) < 0 ||
            link_send(agent, FRAME_DATA, piece, (size_t)size, err) < 0 || link_read(agent, err) < 0)
            return -1;
        if (fifo_size(&agent->in) > 0)
            return 0;
    }
    if (size < 0 || volumes_check_grant(call, volume, true, err) < 0)
        return -1;
    return link_send(agent, FRAME_DONE, NULL, 0, err);
}

/* The content comes from a guest, so a browser must never render it. */
static void begin_download(struct exchange *x, uint64_t size)
{
    if (exchange_status(x))
        return;
    exchange_set_header(x, "Content-Disposition", "attachment");
    exchange_stream(x, 200, "application/octet-stream", size);
}

static int converse(const struct http_call *call, struct link *agent, void *context,
                    struct error *err)
{
    struct content_call *content = context;
    struct frame frame;

    if (is(content, "write") && send_content(call, content->volume, agent, err) < 0)
        return -1;
    while (link_receive(agent, &frame, err) == 0 &&
           volumes_check_grant(call, content->volume, false, err) == 0) {
        const bool takes_entry =
            is(content, "list") ||
            (!is(content, "read") && !is(content, "remove") && !json_length(content->entries));

        link_extend_timeout(agent, frame.type == FRAME_ITEM, frame.size);
        if (frame.type == FRAME_DONE && (is(content, "list") || !takes_entry))
            return 0;
        if (frame.type == FRAME_ITEM && takes_entry) {
            if (add_entry(call, content, &frame, err) < 0)
                break;
        } else if (frame.type == FRAME_DATA && is(content, "read") && frame.size > 0) {
            begin_download(call->x, EXCHANGE_SIZE_UNKNOWN);
            if (exchange_write(call->x, frame.data, frame.size, err) < 0)
                break;
        } else {
            return fail_frame(&frame, err);
        }
    }
    return -1;
}

static int read_number(json_object *request, json_object *given, const char *key, int64_t max,
                       struct error *err)
{
    int64_t number;

    if (member_number(given, key, max, &number, err) < 0)
        return -1;
    if (member_find(given, key))
        json_set_int(request, key, number);
    return 0;
}

/* A PATCH has its settings in its body, and the others in the query. */
static int read_request(struct http_call *call, const struct kind *kind, json_object *request,
                        struct error *err)
{
    static const char *const numbers[] = {"uid", "gid", "mode", "depth"};
    static const int64_t maxima[] = {UINT32_MAX - 1, UINT32_MAX - 1, ALLPERMS, DEPTH_MAX};
    const char *path = exchange_query(call->x, "path");
    const char *force = exchange_query(call->x, "force") ?: "false";
    const bool has_body = !strcmp(kind->method, "PATCH");
    SCOPED_JSON json_object *given =
        has_body ? exchange_read_json(call->x, err) : json_new_object();

    if (!given)
        return -1;
    if (!path || strlen(path) >= PATH_MAX)
        return fail(err, ERROR_BAD_REQUEST, "the query needs a path of under %d bytes", PATH_MAX);
    if (strcasecmp(force, "true") != 0 && strcasecmp(force, "false") != 0)
        return fail(err, ERROR_BAD_REQUEST, "'force' must be true or false");
    json_set_text(request, "call", kind->call);
    json_set_text(request, "path", path);
    json_set_flag(request, "force", kind->status == 201 && !strcasecmp(force, "true"));
    for (size_t i = 0; i < ARRAY_LEN(numbers); i++) {
        if (!has_body)
            json_set_text(given, numbers[i], exchange_query(call->x, numbers[i]));
        if (read_number(request, given, numbers[i], maxima[i], err) < 0)
            return -1;
    }
    return 0;
}

static const struct kind *find_kind(const struct http_call *call)
{
    for (const struct kind *kind = kinds; kind < kinds + ARRAY_LEN(kinds); kind++) {
        if (!strcmp(kind->method, exchange_method(call->x)) &&
            !strcmp(kind->noun, call->parameters[1]))
            return kind;
    }
    return NULL;
}

int volume_content_serve(struct http_call *call, struct error *err)
{
    SCOPED_VOLUME struct volume volume = VOLUME_NONE;
    SCOPED_JSON json_object *request = json_new_object();
    SCOPED_JSON json_object *entries = json_new_array();
    struct content_call content = {find_kind(call), &volume, entries};

    /* Unlike other DELETEs, one of a file is work that the key's shares may refuse. */
    call->urgent = false;
    if (volumes_open_by_token(call, &volume, err) < 0)
        return -1;
    if (!content.kind)
        return fail(err, ERROR_NOT_SUPPORTED, "mayfly has no such call on a volume's files");
    exchange_limit_body(call->x, is(&content, "write") ? volume.size : BODY_MAX);
    if (read_request(call, content.kind, request, err) < 0 ||
        volumes_call(call, &volume, request, strcmp(content.kind->method, "GET") != 0, converse,
                     &content, err) < 0)
        return -1;
    if (is(&content, "read"))
        begin_download(call->x, 0);
    else if (is(&content, "remove"))
        exchange_reply(call->x, content.kind->status, NULL, NULL, 0);
    else
        exchange_reply_json(call->x, content.kind->status,
                            json_object_get(is(&content, "list")
                                                ? entries
                                                : json_object_array_get_idx(entries, 0)));
    return 0;
}
