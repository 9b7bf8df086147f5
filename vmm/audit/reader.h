/* Reads a log line by line, rotated files first, as it stood when reading began. */
#pragma once

#include <stdbool.h>

#include "vmm/base/error.h"

struct audit_line {
    const char *text; /* without its newline, and followed by a NUL */
    size_t size;
    bool ended; /* it had a newline */
    const char *file;
    uint64_t number; /* in that file */
};

/* Returns -1 to stop. */
typedef int audit_visitor(void *context, const struct audit_line *line, struct error *err);

/* Reads one rotated file. Takes the descriptor. */
MUST_CHECK int audit_read_archive(int fd, const char *name, audit_visitor *visit, void *context,
                                  struct error *err);
/* The same for `size` bytes of a live file, from the descriptor's position. */
MUST_CHECK int audit_read_part(int fd, const char *name, uint64_t size, audit_visitor *visit,
                               void *context, struct error *err);

#define AUDIT_READ_FILE_GONE (-2)
/* `path` may also be one gzip file. Fails with -1, or with AUDIT_READ_FILE_GONE if a rotated file
 * was removed before it could be read, as when another process expires it. */
MUST_CHECK int audit_read(const char *path, audit_visitor *visit, void *context, struct error *err);
/* The same, but it skips the rotated files whose records all come before the one numbered `first`.
 */
MUST_CHECK int audit_read_from(const char *path, uint64_t first, audit_visitor *visit,
                               void *context, struct error *err);
