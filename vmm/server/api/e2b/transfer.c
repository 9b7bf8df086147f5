/* /files: downloads, and uploads of one file or of a form. */
#include <string.h>

#include "vmm/base/pathname.h"
#include "vmm/server/api/e2b/access.h"
#include "vmm/server/api/e2b/members.h"
#include "vmm/server/api/e2b/routes.h"
#include "vmm/server/file_transfer.h"

#define METADATA_PREFIX "X-Metadata-"
/* The guest keeps a file's metadata in one block of extended attributes, with a header for each. */
#define METADATA_SIZE_MAX 4000
#define METADATA_OVERHEAD 32
#define METADATA_KEY_MAX 246
#define UPLOAD_FILES_MAX 10000

static const char *query_text(const struct exchange *x, const char *name)
{
    const char *text = exchange_query(x, name);

    return text && *text ? text : NULL;
}

/* Takes `arguments`. */
static int open_call(const struct exchange *x, const struct session *session,
                     struct file_call *file, const char *call, const char *path,
                     json_object *arguments, struct error *err)
{
    return file_call_open(file, ACCESS_CLIENT(session, x), call, path, query_text(x, "username"),
                          arguments, err);
}

int transfer_download(struct http_call *call, struct error *err)
{
    SCOPED_SESSION struct session session = SESSION_NONE;
    SCOPED_FILE_CALL struct file_call file = FILE_CALL_NONE;
    const char *path = query_text(call->x, "path");

    if (access_to_file(call, "read", &session, err) < 0)
        return -1;
    if (!path)
        return fail(err, ERROR_BAD_REQUEST, "'path' is missing");
    if (open_call(call->x, &session, &file, "read", path, NULL, err) < 0)
        return -1;
    return file_transfer_send(call->x, &file, path, err);
}

struct upload {
    struct exchange *x;
    struct session session;
    struct multipart parts; /* not opened for a plain body */
    bool in_parts;
    json_object *metadata;
    size_t metadata_size;
    json_object *written;
    json_object *seen; /* the path and the last name of each file in `written`, as keys */
};

static void upload_close(struct upload *upload)
{
    multipart_close(&upload->parts);
    json_release(&upload->metadata);
    json_release(&upload->written);
    json_release(&upload->seen);
    session_close(&upload->session);
}

static int read_metadata(struct upload *upload, struct error *err)
{
    json_object *headers = exchange_headers(upload->x);
    size_t size = 0;

    json_object_object_foreach (headers, name, value) {
        if (strncasecmp(name, METADATA_PREFIX, strlen(METADATA_PREFIX)) != 0)
            continue;
        const char *key = name + strlen(METADATA_PREFIX);
        size += strlen(key) + strlen(json_text(value)) + METADATA_OVERHEAD;
        if (!*key || strlen(key) > METADATA_KEY_MAX || size > METADATA_SIZE_MAX)
            return fail(err, ERROR_BAD_REQUEST,
                        "a file's metadata may have keys of 1 to %d bytes, and %d bytes in all",
                        METADATA_KEY_MAX, METADATA_SIZE_MAX);
        json_set_text(upload->metadata, key, json_text(value));
    }
    upload->metadata_size = size;
    return 0;
}

/* Refuses a second upload to the same file. Only the guest knows the user's home, so it is asked to
 * resolve the path whenever the file's last name has been seen before. */
static int check_not_written(struct upload *upload, const char *path, struct error *err)
{
    struct file_entry entry;
    char folded[PATH_MAX];

    if (!pathname_fold("/", path, folded) || !json_get_flag(upload->seen, pathname_last(folded)))
        return 0;
    SCOPED_FILE_CALL struct file_call file = FILE_CALL_NONE;
    if (open_call(upload->x, &upload->session, &file, "stat", path, NULL, err) < 0 ||
        file_call_finish(&file, &entry, err) < 0)
        return err->code != ERROR_NOT_FOUND ? -1 : 0;
    if (json_get_flag(upload->seen, entry.path))
        return fail(err, ERROR_BAD_REQUEST,
                    "two files would be %.700s: give one of them another name", entry.path);
    return 0;
}

static int store(struct upload *upload, const char *path, struct error *err)
{
    struct file_entry entry;

    if (!path || !*path)
        return fail(err, ERROR_BAD_REQUEST,
                    "a file has no path: give 'path', or a part's 'filename'");
    if (json_object_array_length(upload->written) == UPLOAD_FILES_MAX)
        return fail(err, ERROR_TOO_LARGE, "one upload may hold %d files", UPLOAD_FILES_MAX);
    if (check_not_written(upload, path, err) < 0)
        return -1;
    SCOPED_FILE_CALL struct file_call file = FILE_CALL_NONE;
    if (open_call(upload->x, &upload->session, &file, "write", path,
                  json_wrap("metadata", json_object_get(upload->metadata)), err) < 0 ||
        file_transfer_receive(upload->x, upload->in_parts ? &upload->parts : NULL, &file, &entry,
                              err) < 0)
        return -1;

    json_object *about = json_new_object();
    json_set_text(about, "name", pathname_last(entry.path));
    json_set_text(about, "type", "file");
    json_set_text(about, "path", entry.path);
    if (json_object_object_length(upload->metadata) > 0)
        json_set(about, "metadata", json_object_get(upload->metadata));
    json_append(upload->written, about);
    json_set_flag(upload->seen, entry.path, true);
    json_set_flag(upload->seen, pathname_last(entry.path), true);
    return exchange_hold(upload->x, 4 * strlen(entry.path) + upload->metadata_size, err);
}

/* The query's path wins, since that is the one that a signature covers. */
static int store_parts(struct upload *upload, const char *path, struct error *err)
{
    struct multipart *parts = &upload->parts;
    int found;

    if (multipart_open(parts, upload->x, err) < 0)
        return -1;
    while ((found = multipart_next(parts, err)) > 0) {
        if (!parts->name || strcmp(parts->name, "file") != 0)
            continue;
        if (path && json_object_array_length(upload->written) > 0)
            return fail(err, ERROR_BAD_REQUEST, "'path' names one file, and there are more");
        if (store(upload, path ? path : parts->filename, err) < 0)
            return -1;
    }
    if (found == 0 && json_object_array_length(upload->written) == 0)
        return fail(err, ERROR_BAD_REQUEST, "the form has no part named 'file'");
    return found;
}

int transfer_upload(struct http_call *call, struct error *err)
{
    SCOPED(upload_close)
    struct upload upload = {.x = call->x,
                            .session = SESSION_NONE,
                            .in_parts = exchange_has_type(call->x, "multipart/form-data"),
                            .metadata = json_new_object(),
                            .written = json_new_array(),
                            .seen = json_new_object()};
    const char *path = query_text(call->x, "path");

    if (access_to_file(call, "write", &upload.session, err) < 0 || read_metadata(&upload, err) < 0)
        return -1;
    file_transfer_allow_body(call->x, &upload.session.entry);
    if ((upload.in_parts ? store_parts(&upload, path, err) : store(&upload, path, err)) < 0)
        return -1;
    exchange_reply_json(call->x, 200, TAKE(upload.written));
    return 0;
}
