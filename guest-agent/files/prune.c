#include "guest-agent/files/prune.h"

#include <fcntl.h>
#include <string.h>

#include "vmm/base/fd.h"

void pruner_free(struct pruner *pruner)
{
    ignore_rules_free(&pruner->rules);
    buffer_free(&pruner->kept);
}

/* As in Git, a .gitignore that is a link or cannot be read has no rules. */
static void add_rules(struct pruner *pruner, int folder, const char *path)
{
    SCOPED_FD int file =
        openat(folder, IGNORE_FILE, O_RDONLY | O_NOFOLLOW | O_NONBLOCK | O_NOCTTY | O_CLOEXEC);
    SCOPED_BUFFER struct buffer text = {0};
    struct error ignored;
    struct stat info;

    if (file >= 0 && fstat(file, &info) == 0 && S_ISREG(info.st_mode) &&
        buffer_read_fd(&text, file, IGNORE_FILE, IGNORE_TEXT_MAX, &ignored) == 0)
        ignore_add(&pruner->rules, path, "", text.data, text.size);
}

/* The first item of the list that does not come before `path`, or NULL. */
static const char *seek(struct pruner *pruner, const char *path)
{
    while (pruner->next + 1 < pruner->kept.size) {
        const char *item = pruner->kept.data + pruner->next;

        if (tree_compare_paths(item + 1, path) >= 0)
            return item;
        pruner->next += strlen(item) + 1;
    }
    return NULL;
}

static bool omits(void *context, int parent, const struct tree_entry *entry)
{
    struct pruner *pruner = context;
    const bool is_folder = entry->kind == ENTRY_FOLDER;
    const char *item = seek(pruner, entry->path);
    const char *below = item ? tree_path_below(item + 1, entry->path) : NULL;
    const bool is_repository = below && !*below && *item == KEPT_REPOSITORY;
    const bool ignored = ignore_check(&pruner->rules, entry->path, is_folder);

    if (is_folder && is_repository)
        ignore_restart(&pruner->rules, entry->path);
    if (is_folder && (is_repository || !ignored)) {
        SCOPED_FD int folder = openat(parent, entry->name, O_PATH | O_NOFOLLOW | O_CLOEXEC);
        add_rules(pruner, folder, entry->path);
    }
    /* The host needs even a .gitignore that ignores itself. */
    return ignored && !below &&
           (entry->kind != ENTRY_FILE || strcmp(entry->name, IGNORE_FILE) != 0);
}

int pruner_begin(struct pruner *pruner, struct link *link, int root, struct tree_filter *filter,
                 struct error *err)
{
    struct frame frame;

    while (link_receive(link, &frame, err) == 0) {
        if (frame.type == FRAME_DONE) {
            add_rules(pruner, root, "");
            filter->omits = omits;
            filter->context = pruner;
            return 0;
        }
        if (frame.type != FRAME_DATA)
            return fail_frame(&frame, err);
        buffer_append(&pruner->kept, frame.data, frame.size);
    }
    return -1;
}
