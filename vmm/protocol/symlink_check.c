#include "vmm/protocol/symlink_check.h"

#include <errno.h>
#include <fcntl.h>
#include <string.h>
#include <unistd.h>

#include "vmm/base/fd.h"
#include "vmm/base/memory.h"

/* Linux follows no more links than this in one path. */
#define NESTING_MAX 40
/* A guest chooses the targets, so name lookups are limited, both for one link and on average. */
#define STEPS_PER_LINK_MAX 1024
#define STEPS_PER_LINK_MEAN 32
#define STEPS_SPARE (64 * STEPS_PER_LINK_MAX)
/* The most rounds of checking. A round that refuses a link for an existing link's sake needs
 * another. */
#define ROUNDS_MAX 4

enum destination {
    INSIDE,
    NOWHERE, /* a missing name, a name below a file, or a loop */
    OUTSIDE, /* or unknown */
};

struct check {
    int root;
    const struct folder_model *model; /* in place of `root`; or NULL */
    struct new_symlink *links;
    size_t count;
    size_t budget; /* the steps that earlier links have left unused */

    /* The state of following one link. */
    size_t steps_left;
    struct tree_path at;
    const char *following[NESTING_MAX]; /* the paths of the links now being followed */
    unsigned nesting;
    struct new_symlink *first_new; /* the first new link on the way */
    bool ignores_refused;          /* use what the host has at a refused link's path */
};

static enum destination follow(struct check *check, const char *target);

static int compare_to_link(const void *path, const void *link)
{
    return tree_compare_paths(path, ((const struct new_symlink *)link)->path);
}

static struct new_symlink *find_new(const struct check *check, const char *path)
{
    struct new_symlink *link =
        bsearch(path, check->links, check->count, sizeof(*link), compare_to_link);

    return link && link->refused && check->ignores_refused ? NULL : link;
}

/* Moves `check->at` from a link to where that link leads. */
static enum destination follow_link(struct check *check, const char *target)
{
    for (unsigned i = 0; i < check->nesting; i++) {
        if (!strcmp(check->following[i], check->at.text))
            return NOWHERE;
    }
    SCOPED_FREE char *path = text_copy(check->at.text);
    if (check->nesting == NESTING_MAX)
        return OUTSIDE;
    check->following[check->nesting++] = path;
    tree_path_leave(&check->at);
    enum destination end = follow(check, target);
    check->following[--check->nesting] = NULL;
    return end;
}

/* As in struct folder_model. `target` must be all zeros. */
static int examine(const struct check *check, const char *path, char target[PATH_MAX])
{
    struct stat info;

    if (check->model)
        return check->model->examine(check->model->context, path, target);
    if (fstatat(check->root, path, &info, AT_SYMLINK_NOFOLLOW) < 0)
        return errno == ENOENT || errno == ENOTDIR ? 0 : -1;
    if (!S_ISLNK(info.st_mode))
        return S_ISDIR(info.st_mode) ? ENTRY_FOLDER : ENTRY_FILE;
    return readlinkat(check->root, path, target, PATH_MAX - 1) < 0 ? -1 : ENTRY_SYMLINK;
}

/* Resolves the last name in `check->at`. Clears *plain unless it is a real folder. */
static enum destination resolve_name(struct check *check, bool *plain)
{
    char old_target[PATH_MAX] = "";
    const int kind = examine(check, check->at.text, old_target);

    if (kind < 0)
        return OUTSIDE;
    if (kind == ENTRY_FOLDER)
        return INSIDE;
    *plain = false;
    /* A new link never takes the place of a file. */
    if (kind == ENTRY_FILE)
        return NOWHERE;

    struct new_symlink *link = find_new(check, check->at.text);
    if (!link || !strcmp(link->target, old_target))
        return *old_target ? follow_link(check, old_target) : NOWHERE;
    if (!check->first_new)
        check->first_new = link;
    return link->refused ? OUTSIDE : follow_link(check, link->target);
}

/* Moves `check->at` from a folder along `target`. */
static enum destination follow(struct check *check, const char *target)
{
    enum destination end = *target == '/' ? OUTSIDE : INSIDE;
    bool plain = true;
    struct error ignored;

    for (size_t length; end != OUTSIDE && *(target += strspn(target, "/")); target += length) {
        char name[NAME_MAX + 1] = "";

        length = strcspn(target, "/");
        if (length > NAME_MAX || check->steps_left == 0)
            return OUTSIDE;
        check->steps_left--;
        memcpy(name, target, length);
        if (!strcmp(name, "..")) {
            if (!plain || check->at.depth == 0)
                return OUTSIDE;
            tree_path_leave(&check->at);
        } else if (end == INSIDE && strcmp(name, ".") != 0) {
            end =
                tree_path_enter(&check->at, name, &ignored) ? resolve_name(check, &plain) : OUTSIDE;
        }
    }
    return end;
}

/* Whether the link at `path` leads outside the root. `path` must be within a tree's limits. */
static bool leads_out(struct check *check, const char *path, const char *target)
{
    check->budget += STEPS_PER_LINK_MEAN;
    const size_t steps = MIN(check->budget, STEPS_PER_LINK_MAX);

    check->at.length = strlen(path);
    memcpy(check->at.text, path, check->at.length + 1);
    check->at.depth = 1;
    for (const char *at = path; *at; at++)
        check->at.depth += *at == '/';
    check->steps_left = steps;
    check->first_new = NULL;
    const enum destination end = follow_link(check, target);
    check->budget -= steps - check->steps_left;
    return end == OUTSIDE;
}

static void check_new_links(struct check *check)
{
    check->budget = STEPS_SPARE;
    check->ignores_refused = false;
    for (struct new_symlink *link = check->links; link < check->links + check->count; link++) {
        if (!link->refused)
            link->refused = leads_out(check, link->path, link->target);
    }
}

/* Returns 1 if it refused a new link, through which the host's link at `path` would lead out.
 * Returns -1 if that link cannot be read, or is too long to follow. */
static int check_old_link(struct check *check, const char *path)
{
    char target[PATH_MAX] = "";

    if (examine(check, path, target) != ENTRY_SYMLINK)
        return -1;
    if (find_new(check, path) || !leads_out(check, path, target))
        return 0;
    if (!check->first_new)
        return check->steps_left == 0 ? -1 : 0;
    check->first_new->refused = true;
    return 1;
}

/* Returns how many new links it refused, or -1. A folder that may not be read is passed over. */
static int check_old_links(struct check *check, struct tree_path *path)
{
    SCOPED(tree_listing_free) struct tree_listing listing = {0};
    SCOPED_FD int folder = openat(check->root, path->depth ? path->text : ".",
                                  O_PATH | O_DIRECTORY | O_NOFOLLOW | O_CLOEXEC);
    struct error ignored;
    struct stat info;
    int refused = 0;

    if (folder < 0 || tree_list(folder, &listing) < 0)
        return errno == EACCES ? 0 : -1;
    check->ignores_refused = true;
    for (int i = 0; i < listing.count; i++) {
        const char *name = listing.entries[i]->d_name;

        if (listing.entries[i]->d_type == DT_REG ||
            fstatat(folder, name, &info, AT_SYMLINK_NOFOLLOW) < 0)
            continue;
        if (!tree_path_enter(path, name, &ignored))
            return -1;
        int more = S_ISDIR(info.st_mode)   ? check_old_links(check, path)
                   : S_ISLNK(info.st_mode) ? check_old_link(check, path->text)
                                           : 0;
        if (more < 0)
            return -1;
        refused += more;
        tree_path_leave(path);
    }
    return refused;
}

/* The same, for a model. */
static int check_model_links(struct check *check)
{
    int refused = 0;

    check->ignores_refused = true;
    for (const char *const *path = check->model->links; *path; path++) {
        const int more = check_old_link(check, *path);

        if (more < 0)
            return -1;
        refused += more;
    }
    return refused;
}

static void check_all(struct check *check, bool merged)
{
    int refused = check->count > 0;

    /* A refusal changes where other links lead, so both checks repeat until there is none. */
    for (int round = 0; refused > 0 && round < ROUNDS_MAX; round++) {
        check_new_links(check);
        refused = !merged        ? 0
                  : check->model ? check_model_links(check)
                                 : check_old_links(check, &(struct tree_path){0});
    }
    for (size_t i = 0; refused != 0 && i < check->count; i++)
        check->links[i].refused = true;
}

void symlinks_check(int root, bool merged, struct new_symlink *links, size_t count)
{
    check_all(&(struct check){.root = root, .links = links, .count = count}, merged);
}

void symlinks_check_model(const struct folder_model *model, struct new_symlink *links, size_t count)
{
    check_all(&(struct check){.root = -1, .model = model, .links = links, .count = count}, true);
}

void symlinks_check_made(int root, struct new_symlink *links, size_t count)
{
    /* With a count of 0, no link is new: each is read from the folder. */
    struct check check = {.root = root, .links = links, .budget = STEPS_SPARE};

    for (struct new_symlink *link = links; link < links + count; link++) {
        if (link->made)
            link->refused = leads_out(&check, link->path, link->target);
    }
}
