/*
 * What a patch needs to know of the host's repository around a folder that is copied in. It is read
 * at the time of the copy, without running Git, and none of it is sent to the guest.
 */
#pragma once

#include "vmm/patch/file_set.h"

struct repository {
    /* NULL if there is no repository. Otherwise:
     *   prefix   the folder's path from the top of the work tree, with a final slash; or ""
     *   sha256   objects are named by SHA-256
     *   rules    [{lead, text}] for ignore_add(): info/exclude, then each .gitignore above */
    json_object *facts;
    int git_folder;
};
#define REPOSITORY_NONE ((struct repository){.git_folder = -1})

void repository_close(struct repository *repository);
#define SCOPED_REPOSITORY SCOPED(repository_close)

/* Finds the repository that holds `folder`, a path without links. */
void repository_find(struct repository *repository, const char *folder);

/* Adds `own_rules` to the facts: the text of that folder's .gitignore, if it has one. */
void repository_note_own_rules(struct repository *repository, const char *folder);

/* Sets listed[i] for each entry of `set` that Git's index lists. `folder` is the path, in the set,
 * of the folder that was given to repository_find(). */
void repository_find_listed(const struct repository *repository, const struct file_set *set,
                            const char *folder, bool *listed);

/* Makes `rules` start afresh at `folder`, with the rules in `facts`. */
void repository_restart_rules(json_object *facts, const char *folder, struct ignore_rules *rules);
