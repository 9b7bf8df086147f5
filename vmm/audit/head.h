/* A log's head records which record is its last. It is kept in the state folder, apart from the
 * log, so that truncation of the log can be detected.
 *
 * The head is written after the records that it names, so a killed process can only leave it behind
 * the log. No sync orders the two writes, so a power cut can leave it ahead. It therefore names two
 * records. The last one written must be in the log until the host reboots. The last one synced must
 * always be there. */
#pragma once

#include <limits.h>

#include "vmm/audit/seal.h"

#define HEAD_BOOT_ID_SIZE 37

struct head_mark {
    uint64_t sequence; /* 0 for no record */
    char hash[SEAL_HASH_DIGITS + 1];
};

/* All zeros if no head is kept. */
struct head {
    uint64_t generation; /* how often it was written */
    char boot_id[HEAD_BOOT_ID_SIZE];
    struct head_mark written;
    struct head_mark synced;
};

/* Writes the path of the head file for `log`, an absolute path with its links resolved. */
MUST_CHECK int head_locate(const char *log, char path[PATH_MAX], struct error *err);
MUST_CHECK int head_read(const char *path, struct head *head, struct error *err);

/* These need the log's lock. A write that fails leaves the head as it was. */
MUST_CHECK int head_write(const char *path, struct head *head, struct error *err);
MUST_CHECK int head_remove(const char *path, struct error *err);

struct head_mark head_mark_of(const struct seal *seal);
/* The last record that the log must contain: `written` in the same boot, or else `synced`. */
struct head_mark head_required(const struct head *head);
