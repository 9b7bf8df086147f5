/* What a copy reads: paths by pattern, archives and accounts. copy.h declares these. */
#include <fnmatch.h>
#include <string.h>
#include <unistd.h>

#include "vmm/base/fd.h"
#include "vmm/base/memory.h"
#include "vmm/base/pathname.h"
#include "vmm/base/room.h"
#include "vmm/image/convert/copy.h"
#include "vmm/image/convert/tar.h"
#include "vmm/image/protocol.h"

/* Links to folders can make a pattern's search grow without end. */
#define MATCH_STEPS_MAX 10000000
#define ACCOUNTS_SIZE_MAX (64 * MIB)
#define CHECKSUM_OFFSET 148
#define CHECKSUM_SIZE 8

struct search {
    struct rootfs *tree;
    copy_visitor *visit;
    void *context;
    uint64_t *steps;
    uint64_t matches;
};

/* `path` has matched so far, and `pattern` is the rest. A name matches itself too. */
static int search_from(struct search *search, const char *path, const char *pattern,
                       struct error *err)
{
    struct node *node = rootfs_find(search->tree, path);

    pattern += strspn(pattern, "/");
    if (!node || (*pattern && !S_ISDIR(node->mode)))
        return 0;
    search->matches += !*pattern;
    if (!*pattern)
        return search->visit(search->context, node, pathname_last(path), err);

    SCOPED_FREE char *part = text_copy_n(pattern, strcspn(pattern, "/"));
    SCOPED_FREE struct name **names = node_list(node);
    for (size_t i = 0; names[i]; i++) {
        if (++*search->steps > MATCH_STEPS_MAX)
            return fail(err, ERROR_TOO_LARGE, "a pattern matches too many paths");
        if (strcmp(part, names[i]->text) != 0 && fnmatch(part, names[i]->text, 0) != 0)
            continue;
        SCOPED_FREE char *inner = text_format("%s/%s", path, names[i]->text);
        if (search_from(search, inner, pattern + strlen(part), err) < 0)
            return -1;
    }
    return 0;
}

static bool has_wildcard(const char *pattern)
{
    for (; *pattern && !strchr("*?[", *pattern); pattern++)
        pattern += *pattern == '\\' && pattern[1];
    return *pattern;
}

int copy_match(struct rootfs *tree, const char *pattern, copy_visitor *visit, void *context,
               uint64_t *steps, struct error *err)
{
    struct search search = {tree, visit, .context = context, .steps = steps};
    char folded[PATH_MAX];

    if (!pathname_fold("/", pattern, folded))
        return fail(err, ERROR_TOO_LARGE, "a path is over %d bytes long", PATH_MAX - 1);
    if (search_from(&search, "", folded, err) < 0)
        return -1;
    if (search.matches == 0 && !has_wildcard(pattern))
        return fail(err, ERROR_BAD_IMAGE, "the source has no '%.600s'", pattern);
    return 0;
}

static bool is_tar_header(const unsigned char block[TAR_BLOCK])
{
    char digits[CHECKSUM_SIZE + 1] = "";
    unsigned long sum = CHECKSUM_SIZE * ' ';

    for (size_t i = 0; i < TAR_BLOCK; i++)
        sum += i - CHECKSUM_OFFSET < CHECKSUM_SIZE ? 0 : block[i];
    memcpy(digits, block + CHECKSUM_OFFSET, CHECKSUM_SIZE);
    return sum == strtoul(digits, NULL, 8);
}

/* Stops the read, by failing with no code, once it has the first block. */
static int take_start(void *block, uint64_t offset, const void *data, size_t size,
                      struct error *err)
{
    if (offset < TAR_BLOCK)
        memcpy((char *)block + offset, data, MIN(size, TAR_BLOCK - offset));
    *err = (struct error){0};
    return offset + size < TAR_BLOCK ? 0 : -1;
}

static int write_copy(void *context, uint64_t offset, const void *data, size_t size,
                      struct error *err)
{
    (void)context;
    if (room_write_at(CONVERTER_COPY, data, size, offset, offset) < 0)
        return fail_state_write(err, "cannot write to the image store");
    return 0;
}

/* Whatever does not decompress is an ordinary file, as under Docker. */
static bool holds_tar(struct blob blob)
{
    struct budget budget = {.scale = 1};
    unsigned char block[TAR_BLOCK];
    struct error ignored;
    SCOPED_STREAM struct stream *stream = stream_open(&blob, NULL, &budget, &ignored);
    size_t filled = 0;

    while (stream && filled < TAR_BLOCK) {
        const void *data;
        const ssize_t count = stream_next(stream, &data, &ignored);

        if (count <= 0)
            return false;
        memcpy(block + filled, data, MIN((size_t)count, TAR_BLOCK - filled));
        filled += (size_t)count;
    }
    return stream && is_tar_header(block);
}

int copy_unpack(struct converter *converter, const struct node *file, struct rootfs *tree,
                struct error *err)
{
    const uint64_t size = file->content.size;
    unsigned char start[TAR_BLOCK] = {0};
    struct blob blob = {CONVERTER_COPY, .part = true, .length = size, .size = SIZE_UNKNOWN};

    if (content_read(&file->content, take_start, start, err) < 0 && err->code)
        return -1;
    if (!codec_detect(start, MIN(size, TAR_BLOCK)) && !is_tar_header(start))
        return 0;
    if (ftruncate(CONVERTER_COPY, 0) < 0 || ftruncate(CONVERTER_COPY, (off_t)size) < 0)
        return fail_state_write(err, "cannot write to the image store");
    if (content_read(&file->content, write_copy, NULL, err) < 0)
        return -1;
    if (!holds_tar(blob))
        return 0;
    return layer_read(converter, tree, &blob, NULL, TAR_ROOT, err) < 0 ? -1 : 1;
}

static int append_text(void *text, uint64_t offset, const void *data, size_t size,
                       struct error *err)
{
    (void)offset;
    (void)err;
    buffer_append(text, data, size);
    return 0;
}

static bool parse_id(const char *text, uint32_t *id)
{
    const unsigned long long number = strtoull(text ?: "", NULL, 10);

    *id = (uint32_t)number;
    return text && *text && !text[strspn(text, "0123456789")] && number < UINT32_MAX;
}

/* Sets ids[0], and from /etc/passwd ids[1] too. A number stands for both. */
static int find_ids(struct rootfs *tree, const char *path, const char *name, uint32_t ids[2],
                    struct error *err)
{
    const struct node *file = rootfs_find(tree, path);
    SCOPED_BUFFER struct buffer text = {0};

    if (parse_id(name, &ids[0]) && parse_id(name, &ids[1]))
        return 0;
    if (file && S_ISREG(file->mode) && file->content.size <= ACCOUNTS_SIZE_MAX &&
        content_read(&file->content, append_text, &text, err) < 0)
        return -1;
    for (char *rest = text.data, *line; (line = strsep(&rest, "\n"));) {
        if (!strcmp(strsep(&line, ":"), name) && strsep(&line, ":") &&
            parse_id(strsep(&line, ":"), &ids[0])) {
            if (!parse_id(strsep(&line, ":"), &ids[1]))
                ids[1] = ids[0];
            return 0;
        }
    }
    ids[0] = ids[1] = 0;
    return strcmp(name, "root")
               ? fail(err, ERROR_BAD_IMAGE, "the image's %s has no '%.100s'", path, name)
               : 0;
}

int copy_find_owner(struct rootfs *tree, const char *text, uint32_t *uid, uint32_t *gid,
                    struct error *err)
{
    SCOPED_FREE char *copy = text_copy(text);
    char *group = copy;
    const char *user = strsep(&group, ":");
    uint32_t ids[2];

    if (find_ids(tree, "/etc/passwd", *user ? user : "0", ids, err) < 0)
        return -1;
    *uid = ids[0];
    *gid = ids[1];
    if (!group || !*group)
        return 0;
    if (find_ids(tree, "/etc/group", group, ids, err) < 0)
        return -1;
    *gid = ids[0];
    return 0;
}
