/*
 * Decides which of a copy's symbolic links may be made on the host: those that stay inside the
 * copy's root folder. A link is followed through the copy's other links and through whatever the
 * folder already holds, so the check runs once all the files and folders are in place.
 *
 * A ".." is accepted only while its target has named nothing but real folders. After a link or a
 * missing name, its meaning could be changed by a later copy into the same folder.
 */
#pragma once

#include "vmm/protocol/tree.h"

struct new_symlink {
    char *path; /* from the root */
    char *target;
    struct timespec mtime;
    bool refused; /* set by the checks */
    bool made;    /* set by the caller, between the two checks */
};

/*
 * `links` are in the order of the tree, and none of them exists yet. `root` is the open folder.
 * If it was there before the copy, set `merged`: a new link is then also refused if one of the
 * folder's own links would lead out through it. Whatever cannot be examined is refused.
 */
void symlinks_check(int root, bool merged, struct new_symlink *links, size_t count);

/* A folder that is known only from a record, without the new links. */
struct folder_model {
    /* Returns ENTRY_FOLDER, ENTRY_FILE, ENTRY_SYMLINK with its target, 0 for a missing name, or -1
     * for one that is unknown or out of bounds. */
    int (*examine)(const void *context, const char *path, char target[PATH_MAX]);
    const void *context;
    const char *const *links; /* the paths of its own links, ending with NULL */
};
/* symlinks_check(), for such a folder. */
void symlinks_check_model(const struct folder_model *model, struct new_symlink *links,
                          size_t count);

/*
 * symlinks_check() assumes that each new link replaces any existing link of the same name. But the
 * old link stays if the new one is refused or cannot be made. So this follows each link that was
 * made through the folder as it now is. The caller removes those that it refuses.
 */
void symlinks_check_made(int root, struct new_symlink *links, size_t count);
