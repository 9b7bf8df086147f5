#include "vmm/patch/selection.h"

#include <stdio.h>
#include <string.h>

#include "vmm/base/json_list.h"
#include "vmm/base/memory.h"
#include "vmm/base/pathname.h"
#include "vmm/patch/git_names.h"
#include "vmm/protocol/symlink_check.h"

/* A folder that was copied in with --exclude. The host may have anything at a path that matches. */
struct exclusion {
    const char *folder;
    const char **globs;
};

struct chooser {
    struct selection *selection;
    struct buffer exclusions; /* of struct exclusion */
    /* The last path of each kind that the walk has met, or NULL. */
    const char *git_folder;
    const char *unwanted;   /* the patch's own globs match it */
    const char *not_copied; /* a copy's globs match it */
    const char *occupied;   /* the host has something there, beside the copies */
    const char *obstacle;   /* it is no folder, and stays */
};

static bool is_kind(const struct file_entry *entry, enum entry_kind kind)
{
    return entry && entry->kind == kind;
}

static bool is_blob(const struct file_entry *entry)
{
    return is_kind(entry, ENTRY_FILE) || is_kind(entry, ENTRY_SYMLINK);
}

static bool is_tracked(const struct file_entry *before)
{
    return is_blob(before) && !before->ignored;
}

static bool is_within(const char *path, const char *folder)
{
    return folder && tree_path_below(path, folder);
}

static void pair_entries(struct selection *selection)
{
    const struct file_set *before = selection->before;
    const struct file_set *after = selection->after;

    selection->changes = memory_new(before->count + after->count, sizeof(*selection->changes));
    for (size_t old = 0, new = 0; old < before->count || new < after->count;) {
        const int order = old == before->count  ? 1
                          : new == after->count ? -1
                                                : tree_compare_paths(before->entries[old].path,
                                                                     after->entries[new].path);
        struct change *change = &selection->changes[selection->count++];

        if (order <= 0)
            change->path = (change->before = &before->entries[old++])->path;
        if (order >= 0)
            change->path = (change->after = &after->entries[new ++])->path;
    }
}

static bool globs_match(const char *const *globs, const char *path, bool is_folder)
{
    if (!path)
        return false;
    const struct tree_entry entry = {is_folder ? ENTRY_FOLDER : ENTRY_FILE, path,
                                     .name = pathname_last(path)};

    return tree_excludes(&(struct tree_filter){.exclude = globs}, &entry);
}

static bool was_not_copied(const struct chooser *chooser, const char *path, bool is_folder)
{
    const struct exclusion *list = (const struct exclusion *)chooser->exclusions.data;

    for (size_t i = 0; i < chooser->exclusions.size / sizeof(*list); i++) {
        const char *below = tree_path_below(path, list[i].folder);

        if (below && globs_match(list[i].globs, below, is_folder))
            return true;
    }
    return false;
}

/* Whether a copy's globs may have left anything out of this folder. */
static bool may_hold_more(const struct chooser *chooser, const char *folder)
{
    const struct exclusion *list = (const struct exclusion *)chooser->exclusions.data;

    for (size_t i = 0; i < chooser->exclusions.size / sizeof(*list); i++) {
        if (is_within(folder, list[i].folder) || is_within(list[i].folder, folder))
            return true;
    }
    return false;
}

static int compare_to_change(const void *path, const void *change)
{
    return tree_compare_paths(path, ((const struct change *)change)->path);
}

static struct change *find_change(const struct selection *selection, const char *path)
{
    return bsearch(path, selection->changes, selection->count, sizeof(*selection->changes),
                   compare_to_change);
}

enum git_part {
    GIT_HEAD,
    GIT_COMMONDIR,
    GIT_OBJECTS,
    GIT_REFS,
    GIT_PARTS
};

/* Notes in each folder the parts of a repository that it has. The host may ignore case. */
static void find_git_parts(const struct selection *selection)
{
    static const char *const names[GIT_PARTS] = {"HEAD", "commondir", "objects", "refs"};

    for (size_t i = 0; i < selection->count; i++) {
        const char *path = selection->changes[i].path;
        const char *name = pathname_last(path);

        for (unsigned part = 0; part < GIT_PARTS; part++) {
            if (strcasecmp(name, names[part]) != 0)
                continue;
            SCOPED_FREE char *parent = text_copy_n(path, (size_t)(name - path) - (name > path));
            struct change *folder = find_change(selection, parent);
            if (folder)
                folder->git_parts |= 1U << part;
        }
    }
}

/* Whether Git would take a folder for a repository's data, and obey its config, before or after. */
static bool is_git_folder(const struct change *folder)
{
    const unsigned shared = 1U << GIT_HEAD | 1U << GIT_COMMONDIR;
    const unsigned whole = 1U << GIT_HEAD | 1U << GIT_OBJECTS | 1U << GIT_REFS;

    return (folder->git_parts & shared) == shared || (folder->git_parts & whole) == whole;
}

/* Notes what holds for all that is below this path. */
static void enter(struct chooser *chooser, struct change *change)
{
    const char *path = change->path;
    const bool is_folder =
        is_kind(change->before, ENTRY_FOLDER) || is_kind(change->after, ENTRY_FOLDER);
    json_object *globs =
        change->before ? json_get(change->before->note, "exclude", json_type_array) : NULL;

    if (!is_within(path, chooser->git_folder) &&
        (git_refuses_path(pathname_last(path), false) || (is_folder && is_git_folder(change))))
        chooser->git_folder = path;
    change->is_git = is_within(path, chooser->git_folder);
    if (!is_within(path, chooser->unwanted) &&
        globs_match(chooser->selection->exclude, path, is_folder))
        chooser->unwanted = path;
    if (!change->before && !is_within(path, chooser->not_copied) &&
        was_not_copied(chooser, path, is_folder))
        chooser->not_copied = path;
    if (!change->before && !is_within(path, chooser->occupied) &&
        surroundings_occupy(chooser->selection->around, path, is_folder))
        chooser->occupied = path;
    if (globs)
        buffer_append(&chooser->exclusions, &(struct exclusion){path, json_text_list(globs, 0)},
                      sizeof(struct exclusion));
}

static bool is_same(const struct file_entry *before, const struct file_entry *after)
{
    return before && after && before->kind == after->kind &&
           (!is_blob(before) || (before->executable == after->executable &&
                                 !memcmp(before->id.sha1, after->id.sha1, sizeof(after->id.sha1))));
}

static void skip(const struct selection *selection, struct change *change, enum skip_reason reason)
{
    change->removes = change->adds = false;
    skip_list_add(selection->skipped, change->path, reason);
}

/* As in Git, a file that is tracked counts whatever the rules now say, and any other counts only if
 * they do not ignore it. */
static void decide(const struct chooser *chooser, struct change *change)
{
    const struct selection *selection = chooser->selection;
    const struct file_entry *before = change->before;
    const struct file_entry *after = change->after;
    const char *path = change->path;
    const bool appears =
        after && after->kind != ENTRY_FOLDER && (is_tracked(before) || !after->ignored);

    if ((!is_tracked(before) && !appears) || is_same(before, after) ||
        !is_within(path, selection->only) || is_within(path, chooser->unwanted) ||
        (!before && is_within(path, chooser->not_copied)))
        return;
    if (change->is_git ||
        git_refuses_path(path, is_kind(before, ENTRY_SYMLINK) || is_kind(after, ENTRY_SYMLINK))) {
        skip(selection, change, SKIP_GIT_DATA);
    } else if (is_kind(after, ENTRY_SPECIAL)) {
        skip(selection, change, SKIP_SPECIAL_FILE);
    } else if (is_kind(before, ENTRY_SPECIAL) || is_within(path, chooser->obstacle) ||
               (!before &&
                (is_within(path, chooser->occupied) || was_not_copied(chooser, path, true))) ||
               selection->prefix_length + strlen(path) >= PATH_MAX) {
        skip(selection, change, SKIP_CANNOT_APPLY);
    } else {
        change->removes = is_blob(before);
        change->adds = appears;
    }
}

/* The tree whose .gitignore the host will have in `folder`. One that goes is in neither. */
static const struct file_set *source_of_rules(const struct selection *selection, const char *folder)
{
    SCOPED_FREE char *path = text_format("%s%s" IGNORE_FILE, folder, *folder ? "/" : "");
    const struct change *file = find_change(selection, path);
    const bool is_replaced = file && (file->adds ? is_kind(file->after, ENTRY_FILE) &&
                                                       !is_kind(file->before, ENTRY_FOLDER)
                                                 : file->removes);

    return is_replaced ? selection->after : selection->before;
}

/* The guest's rules chose the changes, but the patch may not carry all of those rules. A change
 * that the host's Git would then ignore is dropped, since `git status` would not show it. */
static int drop_hidden(const struct selection *selection, struct error *err)
{
    SCOPED_IGNORE_RULES struct ignore_rules rules = {0};
    const char *hidden_folder = NULL;

    for (size_t i = 0; i < selection->count; i++) {
        struct change *change = &selection->changes[i];
        const char *path = change->path;
        const bool is_folder = is_kind(change->after, ENTRY_FOLDER);

        if (!change->after)
            continue;
        const bool matches = ignore_check(&rules, path, is_folder);
        const bool restarts =
            is_folder && surroundings_restart_rules(selection->around, path, &rules);
        const bool is_hidden = matches && !restarts;
        /* This one stays, because its rules have been counted on. */
        const bool gave_rules =
            !strcmp(pathname_last(path), IGNORE_FILE) && !is_within(path, hidden_folder);
        if (is_hidden && is_folder && !is_within(path, hidden_folder))
            hidden_folder = path;
        if (is_hidden && change->adds && !gave_rules && !is_tracked(change->before))
            change->adds = change->removes = false;
        if (is_folder && !is_hidden &&
            file_set_add_rules(source_of_rules(selection, path), path, &rules, err) < 0)
            return -1;
    }
    return file_set_check_rules(&rules, err);
}

/* Git removes a folder when it removes the last file in it, or when it is empty and in the way. */
static bool folder_goes(const struct selection *selection, const struct change *folder)
{
    const struct change *end = selection->changes + selection->count;

    for (const struct change *at = folder + 1; at < end && is_within(at->path, folder->path);
         at++) {
        const bool has_children = at + 1 < end && is_within(at[1].path, at->path);

        if (!at->removes && !(is_kind(at->before, ENTRY_FOLDER) && has_children))
            return false;
    }
    return true;
}

static bool adds_link(const struct change *change)
{
    return change->adds && change->after->kind == ENTRY_SYMLINK;
}

/* The host's old link stays if a new one in its place is refused. */
static bool keeps_link(const struct change *change)
{
    return is_kind(change->before, ENTRY_SYMLINK) && (!change->removes || adds_link(change));
}

/* The host's folder as it will be after the patch, but for the new links. */
static int examine(const void *context, const char *path, char target[PATH_MAX])
{
    const struct chooser *chooser = context;
    const struct change *change = find_change(chooser->selection, path);

    if ((change && change->is_git) || git_refuses_path(pathname_last(path), false) ||
        (!(change && change->before) &&
         (was_not_copied(chooser, path, true) ||
          surroundings_occupy(chooser->selection->around, path,
                              change && is_kind(change->after, ENTRY_FOLDER)))))
        return -1;
    if (!change)
        return 0;
    if (keeps_link(change)) {
        snprintf(target, PATH_MAX, "%s", change->before->target);
        return ENTRY_SYMLINK;
    }
    if (change->adds)
        return adds_link(change) ? 0 : ENTRY_FILE;
    if (change->before && !change->removes)
        return change->before->kind == ENTRY_FOLDER ? ENTRY_FOLDER : ENTRY_FILE;
    return is_kind(change->after, ENTRY_FOLDER) ? ENTRY_FOLDER : 0;
}

static void refuse_links(const struct chooser *chooser)
{
    const struct selection *selection = chooser->selection;
    SCOPED_FREE struct new_symlink *links = memory_new(selection->count, sizeof(*links));
    SCOPED_FREE const char **old_links = memory_new(selection->count + 1, sizeof(*old_links));
    size_t old_count = 0;
    size_t count = 0;

    for (size_t i = 0; i < selection->count; i++) {
        const struct change *change = &selection->changes[i];

        if (adds_link(change))
            links[count++] =
                (struct new_symlink){change->after->path, .target = change->after->target};
        if (keeps_link(change) && !change->is_git)
            old_links[old_count++] = change->path;
    }
    symlinks_check_model(&(struct folder_model){examine, chooser, old_links}, links, count);
    for (size_t i = 0; i < count; i++) {
        if (links[i].refused)
            skip(selection, find_change(selection, links[i].path), SKIP_LINK_LEADS_OUT);
    }
}

int selection_make(struct selection *selection, struct error *err)
{
    struct chooser chooser = {.selection = selection};

    pair_entries(selection);
    find_git_parts(selection);
    struct change *const end = selection->changes + selection->count;
    for (struct change *change = selection->changes; change < end; change++) {
        enter(&chooser, change);
        decide(&chooser, change);
        if (change->before && change->before->kind != ENTRY_FOLDER && !change->removes)
            chooser.obstacle = change->path;
    }
    const int status = drop_hidden(selection, err);
    for (struct change *change = selection->changes; change < end; change++) {
        if (change->adds && is_kind(change->before, ENTRY_FOLDER) &&
            (may_hold_more(&chooser, change->path) || !folder_goes(selection, change)))
            skip(selection, change, SKIP_CANNOT_APPLY);
    }
    refuse_links(&chooser);
    for (size_t at = 0; at < chooser.exclusions.size; at += sizeof(struct exclusion))
        free(((struct exclusion *)(chooser.exclusions.data + at))->globs);
    buffer_free(&chooser.exclusions);
    return status;
}
