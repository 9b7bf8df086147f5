#include "vmm/copy/inline_tree.h"

#include <string.h>
#include <time.h>

#include "vmm/base/memory.h"

struct walk {
    struct tree_sink *sink;
    const struct inline_entry *next;
    size_t left;
    struct timespec now;
    struct tree_path path;
};

static int compare_entries(const void *a, const void *b)
{
    return tree_compare_paths(((const struct inline_entry *)a)->path,
                              ((const struct inline_entry *)b)->path);
}

int inline_tree_sort(struct inline_entry *entries, size_t count, struct error *err)
{
    for (size_t i = 0; i < count; i++) {
        const struct inline_entry *entry = &entries[i];

        if (!*entry->path || !tree_path_is_plain(entry->path, strlen(entry->path)))
            return fail(err, ERROR_BAD_PATH, "'%.200s' has a part that is empty, '.' or '..'",
                        entry->path);
        if (entry->target && strlen(entry->target) >= PATH_MAX)
            return fail(err, ERROR_BAD_PATH, "the target of '%.200s' is too long", entry->path);
    }
    if (count > 0)
        qsort(entries, count, sizeof(*entries), compare_entries);
    for (size_t i = 1; i < count; i++) {
        const char *below = tree_path_below(entries[i].path, entries[i - 1].path);

        if (below && !*below)
            return fail(err, ERROR_BAD_PATH, "'%.200s' is given twice", entries[i].path);
        if (below && !S_ISDIR(entries[i - 1].mode))
            return fail(err, ERROR_BAD_PATH, "'%.200s' is not a folder, but '%.200s' is in it",
                        entries[i - 1].path, entries[i].path);
    }
    return 0;
}

static int emit_children(struct walk *walk, struct error *err);

/* Emits the entry at the walk's path, with all that it holds. */
static int emit(struct walk *walk, const char *name, const struct inline_file *file,
                const char *target, struct error *err)
{
    struct tree_sink *sink = walk->sink;
    const struct tree_entry entry = {
        .kind = S_ISDIR(file->mode) ? ENTRY_FOLDER
                : target            ? ENTRY_SYMLINK
                                    : ENTRY_FILE,
        .path = walk->path.text,
        .name = name,
        .target = target ?: "",
        .mode = file->mode & ACCESSPERMS,
        .mtime = walk->now,
        .size = file->size,
    };

    if (sink->begin(sink, &entry, err) < 0)
        return -1;
    for (size_t done = 0; done < file->size; done += FRAME_DATA_MAX) {
        if (sink->data(sink, file->data + done, MIN(file->size - done, FRAME_DATA_MAX), err) < 0)
            return -1;
    }
    if (entry.kind == ENTRY_FOLDER && emit_children(walk, err) < 0)
        return -1;
    return sink->end(sink, &entry, err) < 0 ? -1 : 0;
}

/* What follows the walk's path in that of the next entry; NULL if that lies elsewhere. */
static const char *next_below(const struct walk *walk)
{
    return walk->left > 0 ? tree_path_below(walk->next->path, walk->path.text) : NULL;
}

static int emit_children(struct walk *walk, struct error *err)
{
    static const struct inline_entry implied = {.mode = S_IFDIR | 0755};

    for (const char *rest; (rest = next_below(walk));) {
        const size_t length = strcspn(rest, "/");
        SCOPED_FREE char *part = text_copy_n(rest, length);
        const char *name = tree_path_enter(&walk->path, part, err);
        const struct inline_entry *entry = rest[length] ? &implied : walk->next++;
        const struct inline_file file = {
            .data = entry->content.data, .size = entry->content.size, .mode = entry->mode};

        walk->left -= entry != &implied;
        if (!name || emit(walk, name, &file, entry->target, err) < 0)
            return -1;
        tree_path_leave(&walk->path);
    }
    return 0;
}

int inline_tree_walk(const struct inline_file *input, struct tree_sink *sink, struct error *err)
{
    struct walk walk = {sink, input->entries, .left = input->entry_count};

    clock_gettime(CLOCK_REALTIME, &walk.now);
    return emit(&walk, "", input, NULL, err);
}
