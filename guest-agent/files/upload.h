/*
 * An upload is staged in an unnamed file, and reaches its path only once it is complete. An
 * interrupted upload leaves the path as it was. These functions return a descriptor, or -1 with
 * errno.
 */
#pragma once

#include "guest-agent/process/account.h"

/* Opens the unnamed file, on the file system of `path` if that supports O_TMPFILE. */
MUST_CHECK int upload_stage(const char *path);

/* Gives `path` the staged content, and opens it. A new file belongs to `owner`. An existing one is
 * written in place, so it keeps its owner, mode and hard links, and open descriptors see the
 * change. */
MUST_CHECK int upload_commit(int staged, const char *path, const struct account *owner);
