#include "vmm/mcp/file_tools.h"

#include <inttypes.h>
#include <stdio.h>
#include <string.h>

#include "vmm/base/memory.h"
#include "vmm/base/pathname.h"
#include "vmm/base/unicode.h"
#include "vmm/mcp/arguments.h"
#include "vmm/mcp/keyed_lock.h"
#include "vmm/protocol/guest_text.h"
#include "vmm/sandbox/file_call.h"

#define EDITED_MAX (8 * MIB)
/* How far into a file read_file looks for its first line. */
#define SKIPPED_MAX (256 * MIB)
#define SHOWN_MAX (512 * KIB)
#define LISTED_MAX 1000
#define DEPTH_MAX 16

#define fail_argument(err, ...) fail(err, ERROR_BAD_ARGUMENTS, __VA_ARGS__)

struct file_tool {
    const struct mcp_call *call;
    const struct sandbox_entry *entry;
    json_object *outcome;
    char path[PATH_MAX];
    size_t text_max;
};

/* Takes `arguments`. The user is the same as for the sandbox's commands. */
static int open_call(const struct file_tool *tool, struct file_call *file, const char *name,
                     json_object *arguments, struct error *err)
{
    struct sandbox_client client = CLIENT_OF(tool->entry, tool->call->request.cancel);

    client.names_caller = !tool->call->request.key_id;
    return file_call_open(file, &client, name, tool->path,
                          json_get_text(tool->entry->spec, "user") ?: "0", arguments, err);
}

static int open_to_read(const struct file_tool *tool, struct file_call *file, struct error *err)
{
    struct file_item item;

    return open_call(tool, file, "read", NULL, err) < 0 ? -1 : file_call_next(file, &item, err);
}

static int hold(const struct file_tool *tool, size_t size, struct error *err)
{
    struct output_budget *budget = tool->call->request.io.budget;

    return budget ? budget->hold(budget, size, err) : 0;
}

/* Appends the rest of the file, but stops soon after `content` has passed `limit`. */
static int read_rest(const struct file_tool *tool, struct file_call *file, struct buffer *content,
                     size_t limit, struct error *err)
{
    const char *data;
    ssize_t size = 0;

    while (content->size <= limit && (size = file_call_read(file, &data, err)) > 0) {
        if (hold(tool, (size_t)size, err) < 0)
            return -1;
        buffer_append(content, data, (size_t)size);
    }
    return size < 0 ? -1 : 0;
}

/* Leaves *value as it is if the argument is absent. */
static int read_count(const struct file_tool *tool, const char *name, int64_t max, int64_t *value,
                      struct error *err)
{
    json_object *arguments = tool->call->arguments;

    if (json_object_object_get(arguments, name) && !json_get_int(arguments, name, 1, max, value))
        return fail_argument(err, "\"%s\" must be from 1 to %" PRId64, name, max);
    return 0;
}

/* Some of a file's lines, gathered from its pieces. */
struct excerpt {
    int64_t first; /* lines count from 1 */
    int64_t count;
    int64_t line; /* that the next byte is in */
    struct buffer text;
    size_t whole_size; /* of the complete lines in `text` */
    bool has_more;
};

static void excerpt_add(struct excerpt *excerpt, const char *data, size_t size, size_t limit)
{
    for (const char *end = data + size; data < end && !excerpt->has_more;) {
        const char *newline = memchr(data, '\n', (size_t)(end - data));
        const size_t length = (size_t)((newline ? newline + 1 : end) - data);

        if (excerpt->line >= excerpt->first) {
            const size_t room =
                excerpt->line - excerpt->first < excerpt->count ? limit - excerpt->text.size : 0;
            buffer_append(&excerpt->text, data, MIN(length, room));
            excerpt->has_more = length > room;
        }
        if (newline && !excerpt->has_more) {
            excerpt->line++;
            excerpt->whole_size = excerpt->text.size;
        }
        data += length;
    }
}

static int show_excerpt(const struct file_tool *tool, const struct excerpt *excerpt,
                        struct error *err)
{
    const struct buffer *text = &excerpt->text;
    const bool cuts_line = excerpt->has_more && excerpt->whole_size == 0;
    SCOPED_FREE char *note = NULL;

    if (text->size == 0 && excerpt->first > 1)
        return fail_argument(err, "the file ends before line %" PRId64, excerpt->first);
    if (text->size == 0) {
        mcp_add_text(tool->outcome, "[The file is empty.]", "", 0);
        return 0;
    }
    if (memchr(text->data, '\0', text->size))
        return fail(err, ERROR_BAD_TYPE,
                    "the file is neither UTF-8 text nor a PNG, JPEG, GIF or WebP picture: examine "
                    "or convert it with a command");
    mcp_add_text(tool->outcome, "", text->data,
                 cuts_line           ? text_whole_size(text->data, text->size)
                 : excerpt->has_more ? excerpt->whole_size
                                     : text->size);
    if (cuts_line)
        note = text_format("[Line %" PRId64 " is cut at %s: use a command to see the rest of it.]",
                           excerpt->first, units_format_size(tool->text_max).text);
    else if (excerpt->has_more)
        note = text_format("[These are lines %" PRId64 " to %" PRId64
                           ". For more, give \"offset\": %" PRId64 ".]",
                           excerpt->first, excerpt->line - 1, excerpt->line);
    if (note)
        mcp_add_text(tool->outcome, note, "", 0);
    return 0;
}

/* `head` has been read already, and is all of the file if `is_whole`. */
static int read_text(const struct file_tool *tool, struct file_call *file,
                     const struct buffer *head, bool is_whole, struct excerpt *excerpt,
                     struct error *err)
{
    const char *data = head->data;
    uint64_t total = 0;

    for (ssize_t size = (ssize_t)head->size; size != 0;) {
        if (size < 0)
            return -1;
        excerpt_add(excerpt, data, (size_t)size, tool->text_max);
        if ((total += (uint64_t)size) > SKIPPED_MAX)
            return fail(err, ERROR_TOO_LARGE,
                        "that line is over %s into the file: read it with a command",
                        units_format_size(SKIPPED_MAX).text);
        size = is_whole || excerpt->has_more ? 0 : file_call_read(file, &data, err);
    }
    return show_excerpt(tool, excerpt, err);
}

static int read_file(const struct file_tool *tool, struct error *err)
{
    const size_t signature_size = 16;
    SCOPED_FILE_CALL struct file_call file = FILE_CALL_NONE;
    SCOPED_BUFFER struct buffer head = {0};
    struct excerpt excerpt = {.first = 1, .count = INT32_MAX, .line = 1};

    if (read_count(tool, "offset", INT32_MAX, &excerpt.first, err) < 0 ||
        read_count(tool, "limit", INT32_MAX, &excerpt.count, err) < 0 ||
        open_to_read(tool, &file, err) < 0 ||
        read_rest(tool, &file, &head, signature_size, err) < 0)
        return -1;
    const bool is_whole = head.size <= signature_size;
    if (!is_whole && mcp_picture_type(head.data, head.size))
        return read_rest(tool, &file, &head, MCP_PICTURE_MAX, err) < 0
                   ? -1
                   : mcp_add_picture(tool->outcome, head.data, head.size, err);
    const int status = read_text(tool, &file, &head, is_whole, &excerpt, err);
    buffer_free(&excerpt.text);
    return status;
}

/* The guest replaces the file only once it has all of it. */
static int store(const struct file_tool *tool, const struct buffer *content, struct error *err)
{
    SCOPED_FILE_CALL struct file_call file = FILE_CALL_NONE;
    struct file_entry written;

    if (open_call(tool, &file, "write", NULL, err) < 0)
        return -1;
    for (size_t done = 0; done < content->size; done += FRAME_DATA_MAX) {
        if (file_call_write(&file, content->data + done, MIN(content->size - done, FRAME_DATA_MAX),
                            err) < 0)
            return -1;
    }
    return file_call_finish(&file, &written, err);
}

static int write_file(const struct file_tool *tool, struct error *err)
{
    SCOPED_BUFFER struct buffer content = {0};

    if (mcp_arguments_content(tool->call->arguments, &content, err) < 0 ||
        store(tool, &content, err) < 0)
        return -1;
    SCOPED_FREE char *words = text_format("Wrote %zu bytes to ", content.size);
    mcp_add_text(tool->outcome, words, tool->path, strlen(tool->path));
    return 0;
}

/* Sets `text` to an argument. With `crlf`, each line in it ends with CR LF. */
static void read_piece(const struct file_tool *tool, const char *name, bool crlf,
                       struct buffer *text)
{
    json_object *given = json_get(tool->call->arguments, name, json_type_string);
    const char *data = json_object_get_string(given);

    buffer_free(text);
    for (int i = 0; i < json_object_get_string_len(given); i++) {
        if (crlf && data[i] == '\n' && (i == 0 || data[i - 1] != '\r'))
            buffer_append(text, "\r", 1);
        buffer_append(text, &data[i], 1);
    }
}

/* Where `wanted` next begins in `text`, from the offset `from` on; or NULL. */
static const char *find(const struct buffer *text, size_t from, const struct buffer *wanted)
{
    return from < text->size
               ? memmem(text->data + from, text->size - from, wanted->data, wanted->size)
               : NULL;
}

static bool uses_crlf(const struct buffer *text)
{
    const char *newline = text->size ? memchr(text->data, '\n', text->size) : NULL;

    return newline && newline > text->data && newline[-1] == '\r';
}

/* Returns how many it replaced. A model writes LF whatever the file has, so the file decides. */
static ssize_t replace(const struct file_tool *tool, const struct buffer *before,
                       struct buffer *after, struct error *err)
{
    SCOPED_BUFFER struct buffer wanted = {0};
    SCOPED_BUFFER struct buffer replacement = {0};
    bool crlf = uses_crlf(before);
    size_t done = 0;
    ssize_t count = 0;

    read_piece(tool, "old_text", crlf, &wanted);
    if (crlf && !find(before, 0, &wanted))
        read_piece(tool, "old_text", crlf = false, &wanted);
    read_piece(tool, "new_text", crlf, &replacement);
    const char *at = find(before, 0, &wanted);
    if (!at)
        return fail_argument(err, "\"old_text\" is not in the file: it must match exactly, with "
                                  "all its spaces and line breaks");
    if (!json_get_flag(tool->call->arguments, "replace_all") &&
        find(before, (size_t)(at - before->data) + 1, &wanted))
        return fail_argument(err, "\"old_text\" is in the file more than once: include more of "
                                  "what surrounds it, or set \"replace_all\"");
    for (; at && after->size <= EDITED_MAX; at = find(before, done, &wanted), count++) {
        buffer_append(after, before->data + done, (size_t)(at - before->data) - done);
        buffer_append(after, replacement.data ?: "", replacement.size);
        done = (size_t)(at - before->data) + wanted.size;
    }
    buffer_append(after, before->data + done, before->size - done);
    return count;
}

static int check_edited_size(const struct buffer *text, struct error *err)
{
    if (text->size <= EDITED_MAX)
        return 0;
    return fail(err, ERROR_TOO_LARGE, "the file is, or would be, over %s: change it with a command",
                units_format_size(EDITED_MAX).text);
}

static int edit_file(const struct file_tool *tool, struct error *err)
{
    json_object *arguments = tool->call->arguments;
    SCOPED_FILE_CALL struct file_call file = FILE_CALL_NONE;
    SCOPED_BUFFER struct buffer before = {0};
    SCOPED_BUFFER struct buffer after = {0};

    if (json_object_get_string_len(json_get(arguments, "old_text", json_type_string)) == 0 ||
        !json_get(arguments, "new_text", json_type_string))
        return fail_argument(err, "give \"old_text\", which may not be empty, and \"new_text\"");
    if (open_to_read(tool, &file, err) < 0 ||
        read_rest(tool, &file, &before, EDITED_MAX, err) < 0 || check_edited_size(&before, err) < 0)
        return -1;
    file_call_close(&file);
    const ssize_t count = replace(tool, &before, &after, err);
    if (count < 0 || check_edited_size(&after, err) < 0 || hold(tool, after.size, err) < 0 ||
        store(tool, &after, err) < 0)
        return -1;
    SCOPED_FREE char *words = text_format("Made %zd change%s to ", count, count == 1 ? "" : "s");
    mcp_add_text(tool->outcome, words, tool->path, strlen(tool->path));
    return 0;
}

/* One line, whatever characters the names have. */
static void describe_entry(const struct file_tool *tool, const struct file_entry *entry,
                           struct buffer *text)
{
    const size_t folder = strlen(tool->path);
    const char *name =
        strncmp(entry->path, tool->path, folder) ? entry->path : entry->path + folder;

    name += *name == '/';
    unicode_append_visible(text, name, strnlen(name, PATH_MAX));
    if (entry->target) {
        buffer_printf(text, " -> ");
        unicode_append_visible(text, entry->target, strnlen(entry->target, PATH_MAX));
    } else if (entry->is_folder) {
        buffer_printf(text, "/");
    } else {
        buffer_printf(text, " (%" PRId64 " bytes)", entry->size);
    }
    buffer_printf(text, "\n");
}

static int list_files(const struct file_tool *tool, struct error *err)
{
    SCOPED_FILE_CALL struct file_call file = FILE_CALL_NONE;
    SCOPED_BUFFER struct buffer text = {0};
    struct file_item item;
    int64_t depth = 1;
    size_t count = 0;
    int found;

    if (read_count(tool, "depth", DEPTH_MAX, &depth, err) < 0)
        return -1;
    json_object *arguments = json_new_object();
    json_set_int(arguments, "depth", depth);
    if (open_call(tool, &file, "list", arguments, err) < 0)
        return -1;
    while ((found = file_call_next(&file, &item, err)) > 0 && count < LISTED_MAX &&
           text.size < tool->text_max) {
        describe_entry(tool, &item.entry, &text);
        count++;
    }
    if (found < 0)
        return -1;
    if (found > 0)
        buffer_printf(&text, "[These are only the first %zu entries.]\n", count);
    else if (count == 0)
        buffer_printf(&text, "[The folder is empty.]\n");
    mcp_add_text(tool->outcome, "", text.data, text.size);
    return 0;
}

int mcp_file_tool(const struct mcp_call *call, const struct sandbox_entry *entry,
                  json_object *outcome, struct error *err)
{
    const enum mcp_kind kind = call->target.kind;
    const bool lists_default =
        kind == MCP_LIST_FILES && !json_object_object_get(call->arguments, "path");
    const char *path = lists_default ? "" : json_get_text(call->arguments, "path");
    struct file_tool tool = {call, entry, outcome,
                             .text_max = MIN(mcp_catalog_max_output(&call->request), SHOWN_MAX)};
    SCOPED_KEYED_LOCK struct keyed_lock lock = {0};

    if (!path || (kind != MCP_LIST_FILES && (!*path || path[strlen(path) - 1] == '/')))
        return fail_argument(err, "\"path\" must name a file in the sandbox");
    /* The guest knows where the user's home is. */
    if (!strncmp(path, "~/", 2)
            ? snprintf(tool.path, sizeof(tool.path), "%s", path) >= PATH_MAX
            : !pathname_fold(json_get_text(entry->spec, "workdir") ?: "/", path, tool.path))
        return fail_argument(err, "\"path\" is over %d bytes long", PATH_MAX - 1);
    if (kind == MCP_READ_FILE || kind == MCP_LIST_FILES)
        return (kind == MCP_READ_FILE ? read_file : list_files)(&tool, err);
    /* Models send several edits of one file at once, and none may undo another. */
    if (keyed_lock_take(&lock, entry->id, call->request.cancel, err) < 0)
        return -1;
    return (kind == MCP_WRITE_FILE ? write_file : edit_file)(&tool, err);
}
