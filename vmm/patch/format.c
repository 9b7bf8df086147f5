#include "vmm/patch/format.h"

#include <inttypes.h>
#include <string.h>
#include <zlib.h>

#include "vmm/base/fd.h"
#include "vmm/base/hex.h"
#include "vmm/base/memory.h"
#include "vmm/base/room.h"
#include "vmm/patch/line_diff.h"

#define CHUNK_SIZE (64 * KIB)
/* The bytes that one line of a binary patch holds. */
#define BINARY_LINE_SIZE 52

struct formatter {
    const struct selection *selection;
    const char *prefix;
    bool sha256;
    int fd;
    uint64_t written;
    struct buffer text; /* not yet written */
    int64_t diff_budget;
};

/* Writes what has gathered, if that is at least `least` bytes. */
static int flush(struct formatter *f, size_t least, struct error *err)
{
    if (f->written + f->text.size > PATCH_SIZE_MAX)
        return fail(err, ERROR_TOO_LARGE,
                    "the patch is over 1023M, which is more than Git takes: ignore or exclude the "
                    "large files, and copy them out");
    if (f->text.size < least)
        return 0;
    if (room_write_at(f->fd, f->text.data, f->text.size, f->written, f->written) < 0)
        return fail_state_write(err, "cannot write the patch");
    f->written += f->text.size;
    f->text.size = 0;
    return 0;
}

static bool needs_escape(char byte)
{
    return (unsigned char)byte < ' ' || (unsigned char)byte > '~' || byte == '"' || byte == '\\';
}

/* An odd name is quoted as in C, so no name can end its line or reach a terminal as it is. */
static void add_name(struct formatter *f, const char *lead, char side, const char *path)
{
    static const char escaped[] = "\a\b\t\n\v\f\r\"\\";
    SCOPED_FREE char *name = text_format("%c/%s%s", side, f->prefix, path);
    /* Git does not quote a folder that ends in a space, but cannot read that back. */
    const char *quote = strstr(name, " /") ? "\"" : "";

    for (const char *at = name; *at; at++)
        quote = needs_escape(*at) ? "\"" : quote;
    buffer_printf(&f->text, "%s%s", lead, quote);
    for (const char *at = name, *found; *at; at++) {
        if (!needs_escape(*at))
            buffer_append(&f->text, at, 1);
        else if ((found = strchr(escaped, *at)))
            buffer_printf(&f->text, "\\%c", "abtnvfr\"\\"[found - escaped]);
        else
            buffer_printf(&f->text, "\\%03o", (unsigned char)*at);
    }
    buffer_printf(&f->text, "%s", quote);
}

/* A tab ends a name that has a space. */
static void add_name_line(struct formatter *f, const char *lead, char side,
                          const struct file_entry *entry)
{
    if (!entry) {
        buffer_printf(&f->text, "%s/dev/null\n", lead);
        return;
    }
    add_name(f, lead, side, entry->path);
    buffer_printf(&f->text, "%s\n", strchr(f->prefix, ' ') || strchr(entry->path, ' ') ? "\t" : "");
}

static const char *mode_of(const struct file_entry *entry)
{
    return entry->kind == ENTRY_SYMLINK ? "120000" : entry->executable ? "100755" : "100644";
}

static void add_id(struct formatter *f, const char *lead, const struct file_entry *entry)
{
    const struct blob_id id = entry ? entry->id : (struct blob_id){0};
    char hex[2 * SHA256_SIZE + 1];

    hex_encode(hex, f->sha256 ? id.sha256 : id.sha1,
               f->sha256 ? sizeof(id.sha256) : sizeof(id.sha1));
    buffer_printf(&f->text, "%s%s", lead, hex);
}

/* A line is its length as a letter, and five digits of base 85 for each four bytes. */
static void add_binary_line(struct buffer *text, const unsigned char *bytes, size_t size)
{
    static const char digits[] = "0123456789ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz"
                                 "!#$%&()*+-;<=>?@^_`{|}~";
    char line[1 + BINARY_LINE_SIZE / 4 * 5 + 1] = {
        (char)(size <= 26 ? 'A' + size - 1 : 'a' + size - 27)};
    size_t length = 1;

    for (size_t start = 0; start < size; start += 4, length += 5) {
        uint32_t group = 0;

        for (size_t i = start; i < start + 4; i++)
            group = group << 8 | (i < size ? bytes[i] : 0);
        for (size_t i = 5; i-- > 0; group /= 85)
            line[length + i] = digits[group % 85];
    }
    line[length] = '\n';
    buffer_append(text, line, length + 1);
}

static void end_stream(z_stream *stream)
{
    deflateEnd(stream);
}

/* The whole of a file, deflated. No entry is an empty file. */
static int add_literal(struct formatter *f, const struct file_set *set,
                       const struct file_entry *entry, struct error *err)
{
    const uint64_t size = entry ? entry->size : 0;
    unsigned char chunk[CHUNK_SIZE];
    unsigned char lines[1024 * BINARY_LINE_SIZE];
    SCOPED(end_stream) z_stream stream = {.next_out = lines, .avail_out = sizeof(lines)};
    uint64_t done = 0;

    memory_require(deflateInit(&stream, Z_BEST_SPEED) == Z_OK);
    buffer_printf(&f->text, "literal %" PRIu64 "\n", size);
    for (bool ended = false; !ended;) {
        if (stream.avail_in == 0 && done < size) {
            stream.next_in = chunk;
            stream.avail_in = (uInt)MIN(size - done, sizeof(chunk));
            if (fd_read_at(set->fd, chunk, stream.avail_in, entry->offset + done) < 0)
                return fail_errno(err, "cannot read the copy of %s", entry->path);
            done += stream.avail_in;
        }
        ended = deflate(&stream, done == size ? Z_FINISH : Z_NO_FLUSH) == Z_STREAM_END;
        if (!ended && stream.avail_out > 0)
            continue;
        for (const unsigned char *at = lines; at < stream.next_out; at += BINARY_LINE_SIZE)
            add_binary_line(&f->text, at, MIN((size_t)(stream.next_out - at), BINARY_LINE_SIZE));
        stream.next_out = lines;
        stream.avail_out = sizeof(lines);
        if (flush(f, CHUNK_SIZE, err) < 0)
            return -1;
    }
    buffer_printf(&f->text, "\n");
    return 0;
}

/* Returns 1 with the content if it is text, and 0 if it is not or was not kept. */
static int read_text(const struct file_set *set, const struct file_entry *entry,
                     struct buffer *text, struct error *err)
{
    if (!entry)
        return 1;
    if (entry->kind == ENTRY_FILE && (!entry->stored || entry->size > TEXT_SIZE_MAX))
        return 0;
    if (file_set_read(set, entry, text, err) < 0)
        return -1;
    return !memchr(text->data, '\0', text->size) && line_count(text) <= LINE_DIFF_LINES_MAX;
}

static int add_content(struct formatter *f, const struct file_entry *old,
                       const struct file_entry *new, struct error *err)
{
    SCOPED_BUFFER struct buffer old_text = {0};
    SCOPED_BUFFER struct buffer new_text = {0};
    const int old_is_text = read_text(f->selection->before, old, &old_text, err);
    const int is_text =
        old_is_text > 0 ? read_text(f->selection->after, new, &new_text, err) : old_is_text;

    if (is_text < 0)
        return -1;
    if (is_text && old_text.size + new_text.size > 0) {
        add_name_line(f, "--- ", 'a', old);
        add_name_line(f, "+++ ", 'b', new);
        line_diff(&old_text, &new_text, &f->diff_budget, &f->text);
    }
    if (is_text)
        return 0;
    buffer_printf(&f->text, "GIT binary patch\n");
    if (add_literal(f, f->selection->after, new, err) < 0)
        return -1;
    /* The second part is only for `git apply -R`. */
    return !old || old->stored ? add_literal(f, f->selection->before, old, err) : 0;
}

/* `old` and `new` are of one kind, and one of them may be NULL. */
static int add_section(struct formatter *f, const char *path, const struct file_entry *old,
                       const struct file_entry *new, struct error *err)
{
    const bool keeps_mode = old && new && old->executable == new->executable;

    add_name(f, "diff --git ", 'a', path);
    add_name(f, " ", 'b', path);
    if (old && new && !keeps_mode)
        buffer_printf(&f->text, "\nold mode %s\nnew mode %s", mode_of(old), mode_of(new));
    else if (old && !new)
        buffer_printf(&f->text, "\ndeleted file mode %s", mode_of(old));
    else if (new && !old)
        buffer_printf(&f->text, "\nnew file mode %s", mode_of(new));
    buffer_printf(&f->text, "\n");
    if (!old || !new || memcmp(old->id.sha1, new->id.sha1, sizeof(old->id.sha1)) != 0) {
        add_id(f, "index ", old);
        add_id(f, "..", new);
        buffer_printf(&f->text, "%s%s\n", keeps_mode ? " " : "", keeps_mode ? mode_of(old) : "");
        if (add_content(f, old, new, err) < 0)
            return -1;
    }
    return flush(f, CHUNK_SIZE, err);
}

static int add_changes(struct formatter *f, struct error *err)
{
    for (size_t i = 0; i < f->selection->count; i++) {
        const struct change *change = &f->selection->changes[i];
        const struct file_entry *old = change->removes ? change->before : NULL;
        const struct file_entry *new = change->adds ? change->after : NULL;

        /* Git writes a change of type as a deletion and an addition. */
        if (old && new && old->kind != new->kind &&
            add_section(f, change->path, TAKE(old), NULL, err) < 0)
            return -1;
        if ((old || new) && add_section(f, change->path, old, new, err) < 0)
            return -1;
    }
    return flush(f, 1, err);
}

int format_patch(const struct selection *selection, const char *prefix, bool sha256, int fd,
                 struct error *err)
{
    struct formatter f = {selection, prefix, sha256, fd, .diff_budget = LINE_DIFF_STEPS};
    const int status = add_changes(&f, err);

    buffer_free(&f.text);
    return status;
}
