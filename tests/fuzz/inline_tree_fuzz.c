/* A folder from a client's request. Whatever is accepted must be walked as one tree, whole and in
 * order, with nothing below a file or a link. */
#include <sys/stat.h>

#include "tests/fuzz/fuzz.h"
#include "vmm/base/memory.h"
#include "vmm/copy/inline_tree.h"

#define ENTRIES_MAX 64

static const mode_t modes[] = {S_IFREG | 0644, S_IFDIR | 0755, S_IFLNK | 0777};

struct checker {
    struct tree_sink sink;
    char *previous;
    bool previous_is_folder;
    size_t depth;
    size_t leaves;
};

static int begin(struct tree_sink *sink, const struct tree_entry *entry, struct error *err)
{
    struct checker *checker = CONTAINER_OF(sink, struct checker, sink);

    (void)err;
    if (checker->previous) {
        require(*entry->name && !strchr(entry->name, '/') && strcmp(entry->name, "..") != 0);
        require(tree_compare_paths(checker->previous, entry->path) < 0);
        require(checker->previous_is_folder || !tree_path_below(entry->path, checker->previous));
    }
    free(checker->previous);
    checker->previous = text_copy(entry->path);
    checker->previous_is_folder = entry->kind == ENTRY_FOLDER;
    checker->leaves += entry->kind != ENTRY_FOLDER;
    checker->depth++;
    return 0;
}

static int end(struct tree_sink *sink, const struct tree_entry *entry, struct error *err)
{
    (void)entry;
    (void)err;
    require(CONTAINER_OF(sink, struct checker, sink)->depth-- > 0);
    return 0;
}

bool fuzz_one(struct input *input)
{
    struct inline_entry entries[ENTRIES_MAX];
    struct inline_file folder = {.mode = S_IFDIR | 0755, .entries = entries};
    struct checker checker = {.sink = {.begin = begin, .end = end}};
    struct error err = {0};
    size_t leaves = 0;

    while (input->size > 0 && folder.entry_count < ENTRIES_MAX) {
        const mode_t mode = modes[take8(input) % ARRAY_LEN(modes)];
        const struct input path = take_text(input);

        entries[folder.entry_count++] =
            (struct inline_entry){.path = text_copy_n((const char *)path.data, path.size),
                                  .target = S_ISLNK(mode) ? "/etc" : NULL,
                                  .mode = mode};
        leaves += !S_ISDIR(mode);
    }
    const bool is_accepted = inline_tree_sort(entries, folder.entry_count, &err) == 0 &&
                             inline_tree_walk(&folder, &checker.sink, &err) == 0;
    require(!is_accepted || (checker.depth == 0 && checker.leaves == leaves));
    for (size_t i = 0; i < folder.entry_count; i++)
        free((char *)entries[i].path);
    free(checker.previous);
    return is_accepted || refused(&err, ERROR_NONE);
}

void fuzz_seed(void)
{
    static const char *const paths[] = {"a/b/file", "a", "a-link", "a/b.c", "a/b/empty", "d/link"};

    for (size_t i = 0; i < ARRAY_LEN(paths); i++) {
        seed_number(i % ARRAY_LEN(modes), 1);
        seed_bytes(paths[i], strlen(paths[i]) + 1);
    }
    seed_end();
}
