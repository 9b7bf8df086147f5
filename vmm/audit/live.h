/* A log's live file: the one being appended to. Rotation replaces it while others have it open. */
#pragma once

#include <stdbool.h>

#include "vmm/base/error.h"

/* Opens it with open(2) flags. Anything but a regular file is refused. */
MUST_CHECK int live_open(const char *path, int flags, struct error *err);
/* Locks the file that is now at `path`, and sets *size. Reopens *fd if that is a different file. */
MUST_CHECK int live_lock(int *fd, const char *path, int flags, uint64_t *size, struct error *err);
/* Whether `fd` is the file that is now at `path`. If so, gives its size. */
bool live_is_current(int fd, const char *path, uint64_t *size);
void live_unlock(int fd);
