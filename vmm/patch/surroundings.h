/*
 * What the host had around the copies. A patch whose root is above them is applied in a folder that
 * holds more than was copied in, and must not touch the rest.
 *
 * A folder of the guest stands for one of the host's as far up as their paths end in the same
 * names: with /home/me/app/src/a.py at /task/src/a.py, that is /task/src and /task.
 */
#pragma once

#include "vmm/patch/file_set.h"

/* Adds to the note of a copy's top, given the copy's two absolute paths:
 *   beside    what those folders hold, as hashes of the paths that it would have in the guest
 *   parents   for each of them, innermost first, its facts as in repository.h, or {} */
void surroundings_note(json_object *note, const char *host, const char *guest);

struct surroundings {
    const char *root;        /* of the patch, in the guest */
    struct buffer hashes;    /* sorted */
    json_object *folders;    /* maps a path from the root to the folder's newest facts */
    json_object *repository; /* the root's facts. NULL if the copies came from several places. */
    const struct file_set *copies;
};

void surroundings_free(struct surroundings *surroundings);
#define SCOPED_SURROUNDINGS SCOPED(surroundings_free)

/* Borrows both. The paths of `copies` start at `root`. If that was copied in, nothing is around. */
void surroundings_open(struct surroundings *surroundings, const struct file_set *copies,
                       const char *root);

/* Whether the host had something else at `path`, which was not copied in. A folder on the way to a
 * copy is in the way only of what is no folder. */
bool surroundings_occupy(const struct surroundings *surroundings, const char *path, bool is_folder);

/* If the host's rules for `folder` were noted, whether it was copied in or is above a copy, makes
 * `rules` start afresh with them. */
bool surroundings_restart_rules(const struct surroundings *surroundings, const char *folder,
                                struct ignore_rules *rules);
