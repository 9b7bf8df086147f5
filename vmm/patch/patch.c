#include "vmm/patch/patch.h"

#include <stdio.h>
#include <string.h>

#include "vmm/base/fd.h"
#include "vmm/base/json_list.h"
#include "vmm/base/memory.h"
#include "vmm/base/pathname.h"
#include "vmm/engine/scratch.h"
#include "vmm/patch/format.h"
#include "vmm/patch/git_names.h"
#include "vmm/patch/surroundings.h"

#define DEFAULT_ROOT "task"

void patch_base_free(struct patch_base *base)
{
    file_set_free(&base->files);
}

/* The next entry that is not within the one at `at`. */
static size_t next_top(const struct file_set *set, size_t at)
{
    const char *top = set->entries[at].path;

    while (at < set->count && tree_path_below(set->entries[at].path, top))
        at++;
    return at;
}

/* These return a path in the set's form, or NULL. */

static const char *default_root(const struct file_set *set, struct error *err)
{
    const char *outside = NULL;
    const char *folder = NULL;
    size_t count = 0;

    for (size_t at = 0; at < set->count; at = next_top(set, at)) {
        if (set->entries[at].kind != ENTRY_FOLDER)
            continue;
        folder = set->entries[at].path;
        outside = tree_path_below(folder, DEFAULT_ROOT) ? outside : folder;
        count++;
    }
    if (count < 2 || !outside)
        return count == 1 ? folder : DEFAULT_ROOT;
    error_set(err, ERROR_BAD_USAGE, "%zu folders were copied in: name one, such as /%.300s", count,
              outside);
    return NULL;
}

static const char *root_for(const struct file_set *set, const char *path, char parent[PATH_MAX],
                            struct error *err)
{
    bool holds_copy = false;

    for (size_t at = 0; at < set->count; at = next_top(set, at)) {
        const struct file_entry *top = &set->entries[at];

        if (top->kind == ENTRY_FOLDER && tree_path_below(path, top->path))
            return top->path;
        if (!strcmp(path, top->path)) {
            const size_t length = (size_t)(pathname_last(path) - path);
            snprintf(parent, PATH_MAX, "%.*s", (int)(length ? length - 1 : 0), path);
            return parent;
        }
        holds_copy |= tree_path_below(top->path, path) != NULL;
    }
    if (holds_copy)
        return path;
    if (set->count == 0)
        error_set(err, ERROR_BAD_USAGE, "nothing was copied in, by --in or 'mayfly cp'");
    else
        error_set(err, ERROR_BAD_USAGE,
                  "nothing was copied to /%.300s: name another, such as /%.300s", path,
                  set->entries[0].path);
    return NULL;
}

/* Drops what is outside `root`, and makes the other paths start there. */
static void narrow(struct file_set *set, const char *root)
{
    const size_t count = set->count;

    set->count = 0;
    for (size_t i = 0; i < count; i++) {
        struct file_entry *entry = &set->entries[i];
        const char *below = tree_path_below(entry->path, root);

        if (below && strlen(below) < PATH_MAX) {
            memmove(entry->path, below, strlen(below) + 1);
            set->entries[set->count++] = *entry;
        } else {
            file_entry_free(entry);
        }
    }
}

int patch_base_open(struct patch_base *base, const struct baseline *baseline, const char *path,
                    struct error *err)
{
    char folded[PATH_MAX];
    char parent[PATH_MAX];

    if (baseline_load(baseline, &base->files, err) < 0)
        return -1;
    if (path && !pathname_fold("/", path, folded))
        return fail_errno(err, "cannot use the path");
    const char *wanted = path ? folded + 1 : default_root(&base->files, err);
    const char *root = wanted ? root_for(&base->files, wanted, parent, err) : NULL;
    if (!root)
        return -1;
    if (snprintf(base->root, sizeof(base->root), "/%s", root) >= PATH_MAX)
        return fail_damaged_baseline(err);
    snprintf(base->only, sizeof(base->only), "%s", tree_path_below(wanted, root));
    narrow(&base->files, base->root + 1);
    return 0;
}

static json_object *note_of(const struct file_set *set, const char *path, const char *key,
                            json_type type)
{
    const struct file_entry *entry = file_set_find(set, path);

    return entry ? json_get(entry->note, key, type) : NULL;
}

/* The list that FRAME_GET describes. */
static void list_kept(const struct file_set *before, struct buffer *kept)
{
    for (size_t i = 0; i < before->count; i++) {
        const struct file_entry *entry = &before->entries[i];
        const bool is_repository = json_get(entry->note, "repository", json_type_object) != NULL;

        if (is_repository || (entry->kind != ENTRY_FOLDER && !entry->ignored))
            buffer_printf(kept, "%c%s%c", is_repository ? KEPT_REPOSITORY : KEPT_FILE, entry->path,
                          '\0');
    }
}

/* Whether a glob matches anything that was copied in, as by a later copy. */
static bool excludes_any(const struct file_set *set, const char *const *globs)
{
    for (size_t i = 0; i < set->count; i++) {
        const struct file_entry *file = &set->entries[i];
        const struct tree_entry entry = {file->kind, file->path, .name = pathname_last(file->path)};

        if (tree_excludes(&(struct tree_filter){.exclude = globs}, &entry))
            return true;
    }
    return false;
}

/* A folder that has gone counts as empty. */
static int read_guest(const struct patch_base *base, struct copier copier, bool sha256,
                      struct file_set *after, struct error *err)
{
    SCOPED_FREE const char **copied_without =
        json_text_list(note_of(&base->files, "", "exclude", json_type_array), 0);
    struct file_collector collector = {after, .with_sha256 = sha256, .before = &base->files};
    SCOPED_MANIFEST struct manifest seen = {0};
    SCOPED_BUFFER struct buffer kept = {0};

    /* The selection leaves these out too. Here they only save work. */
    if (text_list_length(copier.filter.exclude) == 0 && !excludes_any(&base->files, copied_without))
        copier.filter.exclude = copied_without;
    list_kept(&base->files, &kept);
    copier.kept = &kept;
    copier.observer = file_collector_sink(&collector);
    copier.filter.split_links = copier.filter.skip_git = true;
    copier.budget = (struct copy_budget){.limit = copier.budget.limit};
    const int status = files_get(&copier, base->root, NULL, NULL, &seen, err);
    buffer_free(&collector.small);
    if (status < 0)
        return after->count == 0 && err->code == ERROR_OUTPUT_MISSING ? 0 : -1;
    if (after->entries[0].kind != ENTRY_FOLDER)
        return fail(err, ERROR_BAD_PATH, "%.300s is no longer a folder", base->root);
    return 0;
}

/* The rules are the guest's .gitignore files, over those that the host had outside the folder. */
static int mark_ignored(const struct surroundings *around, struct file_set *after,
                        struct error *err)
{
    SCOPED_IGNORE_RULES struct ignore_rules rules = {0};

    for (size_t i = 0; i < after->count; i++) {
        struct file_entry *entry = &after->entries[i];
        const bool is_folder = entry->kind == ENTRY_FOLDER;

        entry->ignored = ignore_check(&rules, entry->path, is_folder);
        if (is_folder &&
            (surroundings_restart_rules(around, entry->path, &rules) || !entry->ignored) &&
            file_set_add_rules(after, entry->path, &rules, err) < 0)
            return -1;
    }
    return file_set_check_rules(&rules, err);
}

/* Git reads a patch's paths from the top of the work tree, wherever it is run, and silently passes
 * over those outside the current folder. So the patch of a subfolder has that folder's path. */
static int write_patch(const struct patch_base *base, const struct copier *copier, int fd,
                       struct skip_list *skipped, struct error *err)
{
    SCOPED_SURROUNDINGS struct surroundings around;

    surroundings_open(&around, &base->files, base->root);
    const char *prefix = json_get_text(around.repository, "prefix");
    const bool sha256 = json_get_flag(around.repository, "sha256");
    SCOPED_FD int contents = scratch_create(0, err);
    SCOPED_FILE_SET struct file_set after = {.fd = contents};

    prefix = prefix ? prefix : "";
    if (*prefix && (*pathname_last(prefix) || !tree_path_is_plain(prefix, strlen(prefix) - 1) ||
                    *prefix == '/' || git_refuses_path(prefix, false)))
        return fail(err, ERROR_BAD_PATH, "Git takes no patch for a folder at %.300s", prefix);
    if (contents < 0 || read_guest(base, *copier, sha256, &after, err) < 0 ||
        mark_ignored(&around, &after, err) < 0)
        return -1;
    struct selection selection = {
        &base->files,           &after,         &around,           base->only,
        copier->filter.exclude, strlen(prefix), .skipped = skipped};
    const int status = selection_make(&selection, err);
    SCOPED_FREE struct change *changes = selection.changes;
    return status < 0 ? -1 : format_patch(&selection, prefix, sha256, fd, err);
}

int patch_collect(const struct patch_base *base, const struct copier *copier,
                  const struct copy_path *output, struct manifest *manifest, struct error *err)
{
    SCOPED_FD int patch = scratch_create(0, err);
    struct copier writer = *copier;

    manifest->root = text_copy(base->root);
    if (patch < 0 || write_patch(base, copier, patch, &manifest->skipped, err) < 0)
        return -1;
    if (fchmod(patch, 0644) < 0)
        return fail_errno(err, "cannot set the patch's mode");
    writer.budget = (struct copy_budget){.limit = 2 * PATCH_SIZE_MAX};
    return files_write_from(&writer, output, &(struct copy_path){.fd = patch}, manifest, err);
}
