/*
 * What a task added, changed or deleted in one folder. The host reads the folder before and after,
 * and compares hashes of its own making. Times are ignored, and so is any .git.
 */
#pragma once

#include "vmm/copy/files.h"

/* Before the task. A folder that does not exist yet counts as empty. */
MUST_CHECK int changes_begin(const struct copier *copier, const char *path, struct manifest *before,
                             struct error *err);

/*
 * After it. Writes what is new or different under "files" in `output`, and lists all changes in
 * "changes.json" there. Sets *list to that list, for the caller to release. A carried output gets
 * only the files, which `reported` then lists. For either kind, it gets what was skipped.
 */
MUST_CHECK int changes_collect(struct copier *copier, const char *path,
                               const struct copy_path *output, const struct manifest *before,
                               struct manifest *reported, json_object **list, struct error *err);
