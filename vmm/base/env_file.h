/* Reads the files of --env-file, which have docker's format: NAME=VALUE lines, taken literally. */
#pragma once

#include <stdbool.h>

#include "vmm/base/buffer.h"

#define ENV_FILES_MAX (256 * KIB) /* of all of a command's files together */

/* All zeros is an empty set. */
struct env_files {
    struct buffer variables; /* each NAME=VALUE is followed by a NUL */
    size_t count;
    size_t bytes_read;
    const char **merged;
};
void env_files_free(struct env_files *files);

/*
 * Adds the variables in `fd`, which errors call `path`. A line with only NAME takes this process's
 * variable, if that is set. Such a line is an error without `inherit`, and for MAYFLY_API_KEY and
 * the names in `secrets` (NAME@HOST, ending with NULL). An error names the line, and quotes none of
 * it.
 */
MUST_CHECK int env_files_read(struct env_files *files, int fd, const char *path, bool inherit,
                              const char *const *secrets, struct error *err);

/* Returns the files' variables followed by `later`, in a list that ends with NULL and that `files`
 * owns. In the guest, the last value of a name wins. */
const char *const *env_files_merge(struct env_files *files, const char *const *later);
