/*
 * A log's head: which record is its last. It is kept in the state folder, apart from the log, so
 * that a log whose end was cut off can be told from a shorter one.
 *
 * The head is written after the records that it names, so a killed process only leaves it behind
 * the log. Neither is synced for the other's sake, so a power cut can leave it ahead. It therefore
 * names two records: the last written, which must be there until the host restarts, and the last
 * synced, which must always be there.
 */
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

/* The file of the head of `log`, which is an absolute path with its links resolved. */
MUST_CHECK int head_locate(const char *log, char path[PATH_MAX], struct error *err);
MUST_CHECK int head_read(const char *path, struct head *head, struct error *err);

/* These need the log's lock. A write that fails leaves the head as it was. */
MUST_CHECK int head_write(const char *path, struct head *head, struct error *err);
MUST_CHECK int head_remove(const char *path, struct error *err);

struct head_mark head_mark_of(const struct seal *seal);
/* The last record that no crash can have taken from the log. */
struct head_mark head_required(const struct head *head);
