/*
 * An upload gathers in a file with no name, and reaches its path only once it is whole. One that
 * breaks off leaves the path as it was. These functions return a descriptor, or -1 with errno.
 */
#pragma once

#include "guest-agent/process/account.h"

/* Opens the nameless file, on the file system of `path` if that has such files. */
MUST_CHECK int upload_stage(const char *path);

/* Gives `path` the staged content, and opens it. A new file belongs to `owner`. An existing one is
 * written in place, so it keeps its owner, its mode, its other names and those who have it open. */
MUST_CHECK int upload_commit(int staged, const char *path, const struct account *owner);
