#include "vmm/copy/changes.h"

#include <string.h>

#include "vmm/base/buffer.h"
#include "vmm/base/hex.h"
#include "vmm/protocol/guest_text.h"

#define LIST_VERSION 1

/* Hard links are split, because a changed file may be linked to one that is left out. */
static int read_folder(struct copier *copier, const char *path, const struct copy_path *output,
                       const struct manifest *before, struct manifest *now, struct error *err)
{
    const struct tree_filter given = copier->filter;

    copier->filter.split_links = copier->filter.skip_git = true;
    int status = files_get(copier, path, output, before, now, err);
    copier->filter = given;
    if (status < 0)
        return now->count == 0 && err->code == ERROR_OUTPUT_MISSING ? 0 : -1;
    return now->entries[0].kind == ENTRY_FOLDER ? 0
                                                : fail(err, ERROR_BAD_PATH, "it is not a folder");
}

int changes_begin(const struct copier *copier, const char *path, struct manifest *before,
                  struct error *err)
{
    struct copier own = *copier;

    own.budget = (struct copy_budget){.limit = copier->budget.limit};
    return read_folder(&own, path, NULL, NULL, before, err);
}

static void add_change(json_object *list, const char *change, const struct manifest_entry *entry)
{
    json_object *item = json_new_object();
    char hex[2 * SHA256_SIZE + 1];

    json_set_path(item, "path", "", entry->path);
    json_set_text(item, "change", change);
    json_set_text(item, "type",
                  entry->kind == ENTRY_FOLDER    ? "folder"
                  : entry->kind == ENTRY_SYMLINK ? "symlink"
                                                 : "file");
    if (entry->kind == ENTRY_FILE && strcmp(change, "deleted") != 0) {
        hex_encode(hex, entry->sha256, sizeof(entry->sha256));
        json_set_int(item, "size", (int64_t)entry->size);
        json_set_text(item, "sha256", hex);
    }
    json_append(list, item);
}

/* Both manifests are in the same order, and begin with the root. */
static json_object *compare(const struct manifest *before, const struct manifest *after)
{
    json_object *list = json_new_array();

    for (size_t old = 1, new = 1; old < before->count || new < after->count;) {
        int order = old >= before->count ? 1
                    : new >= after->count
                        ? -1
                        : tree_compare_paths(before->entries[old].path, after->entries[new].path);
        if (order < 0)
            add_change(list, "deleted", &before->entries[old]);
        else if (order > 0)
            add_change(list, "added", &after->entries[new]);
        else if (!manifest_entries_match(&before->entries[old], &after->entries[new]))
            add_change(list, "modified", &after->entries[new]);
        old += order <= 0;
        new += order >= 0;
    }
    return list;
}

static int write_list(struct copier *copier, const struct copy_path *output, json_object *list,
                      struct error *err)
{
    SCOPED_JSON json_object *document = json_new_object();
    SCOPED_BUFFER struct buffer text = {0};
    SCOPED_BUFFER struct buffer rest = {0};

    json_set_int(document, "version", LIST_VERSION);
    json_set(document, "changes", json_object_get(list));
    buffer_printf(&text, "%s\n", json_format(document, true, NULL));
    buffer_printf(&rest, "%s/changes.json", output->rest);
    const struct copy_path file = {
        .fd = output->fd, .rest = rest.data, .overwrite = output->overwrite};
    return files_write(copier, &file, text.data, text.size, err);
}

int changes_collect(struct copier *copier, const char *path, const struct copy_path *output,
                    const struct manifest *before, struct manifest *reported, json_object **list,
                    struct error *err)
{
    SCOPED_MANIFEST struct manifest after = {0};
    SCOPED_BUFFER struct buffer rest = {0};

    if (output->inline_file.is_set) {
        if (read_folder(copier, path, output, before, reported, err) < 0)
            return -1;
        *list = compare(before, reported);
        return 0;
    }
    buffer_printf(&rest, "%s/files", output->rest);
    const struct copy_path files = {
        .host = output->host, .fd = output->fd, .rest = rest.data, .overwrite = output->overwrite};
    const int status = read_folder(copier, path, &files, before, &after, err);
    reported->skipped = after.skipped;
    after.skipped = (struct skip_list){0};
    if (status < 0)
        return -1;
    SCOPED_JSON json_object *changes = compare(before, &after);
    if (write_list(copier, output, changes, err) < 0)
        return -1;
    *list = TAKE(changes);
    return 0;
}
