/*
 * What a command added, changed or deleted in one folder. The host reads the folder before and
 * after, and compares hashes that it computes itself. Times are ignored, and so is any .git.
 */
#pragma once

#include "vmm/copy/files.h"

/* Call before the command. A folder that does not exist yet counts as empty. */
MUST_CHECK int changes_begin(const struct copier *copier, const char *path, struct manifest *before,
                             struct error *err);

/*
 * Call after the command. Writes what is new or different under "files" in `output`, and lists all
 * changes in "changes.json" there. Sets *list to that list, for the caller to release. An inline
 * output gets only the files, and `reported` then lists them. For either kind of output, `reported`
 * lists what was skipped.
 */
MUST_CHECK int changes_collect(struct copier *copier, const char *path,
                               const struct copy_path *output, const struct manifest *before,
                               struct manifest *reported, json_object **list, struct error *err);
