/* Finds where the chain ends in a log file. The caller holds the file's lock. */
#pragma once

#include "vmm/audit/seal.h"

struct tail {
    struct seal head;
    uint64_t torn_size; /* of what follows the last sealed line, newlines included */
    struct sha256_digest torn_hash;
};

/* Fails if the file is not empty and does not begin like an audit log. */
MUST_CHECK int tail_check_opening(int fd, uint64_t size, struct error *err);
/* Finds the last record whose number is at most `sequence`, reading back from the end. *seal is all
 * zeros if the file has none. */
MUST_CHECK int tail_find(int fd, uint64_t size, uint64_t sequence, struct seal *seal,
                         struct error *err);
/* Reads the last seal, and measures any torn text after it. If a crash left the last line without a
 * newline, first appends one and adds it to *size. */
MUST_CHECK int tail_read(int fd, uint64_t *size, struct tail *tail, struct error *err);
