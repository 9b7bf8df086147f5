/* The modes of COPY's --chmod. The converter uses this too. */
#pragma once

#include <stdbool.h>
#include <sys/types.h>

/* Changes the permission bits of *mode as chmod(1) would with no umask. `text` is octal or
 * symbolic. Returns false if it is neither. */
bool file_mode_apply(const char *text, mode_t *mode);
