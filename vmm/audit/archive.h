/* A log's rotated files (archives), in the log's folder. Each is named LOG.SEQ, or LOG.SEQ.gz once
 * compressed, where SEQ is the sequence number of its last record. */
#pragma once

#include <limits.h>
#include <stdbool.h>

#include "vmm/base/error.h"

struct archives {
    char log[PATH_MAX]; /* with links resolved */
    uint64_t *ends;     /* each file's SEQ, oldest first */
    size_t count;
};

/* The caller holds the lock of the log, which is open as `fd`. */
MUST_CHECK int archives_list(struct archives *archives, const char *log, int fd, struct error *err);
void archives_free(struct archives *archives);
#define SCOPED_ARCHIVES SCOPED(archives_free)

struct archive_path {
    char text[PATH_MAX + 32];
};
struct archive_path archive_path(const char *log, uint64_t end, const char *suffix);

/* Opens the plain file, or else the compressed one, and writes its name to `path`. */
MUST_CHECK int archive_open(const char *log, uint64_t end, struct archive_path *path);
/* Does nothing if the file is compressed already, or another process is compressing it. */
MUST_CHECK int archive_compress(const char *log, uint64_t end, struct error *err);
MUST_CHECK int archive_remove(const char *log, uint64_t end, struct error *err);

/* Removes a file that was left unfinished. Keeps errno. */
void archive_discard(const char *path);
/* Syncs the folder that holds `path`. Sets errno on failure. */
MUST_CHECK int archive_sync_folder(const char *path);
