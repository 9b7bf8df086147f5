#include "vmm/audit/tail.h"

#include <string.h>

#include "vmm/base/fd.h"
#include "vmm/base/reserve.h"

#define CHUNK (16 * KIB)

/* Whether a sealed line's newline is the byte before `end`. */
static int seal_before(int fd, uint64_t end, struct seal *seal)
{
    char ending[SEAL_SIZE_MAX + 1];
    size_t size = MIN(end, sizeof(ending));

    if (fd_read_at(fd, ending, size, end - size) < 0)
        return -1;
    return ending[size - 1] == '\n' && seal_parse(ending, size - 1, seal);
}

/* Moves *end back to the end of the last record whose number is at most `sequence`, or to 0. */
static int search_back(int fd, uint64_t *end, uint64_t sequence, struct seal *seal)
{
    char chunk[CHUNK];

    while (*end > 0) {
        size_t size = MIN(*end, sizeof(chunk));
        if (fd_read_at(fd, chunk, size, *end - size) < 0)
            return -1;
        for (; size > 0; size--, --*end) {
            int found = chunk[size - 1] == '\n' ? seal_before(fd, *end, seal) : 0;
            if (found < 0 || (found > 0 && seal->sequence <= sequence))
                return found;
        }
    }
    *seal = (struct seal){0};
    return 0;
}

static int hash_range(int fd, uint64_t start, uint64_t end, struct sha256_digest *digest)
{
    char chunk[CHUNK];
    struct sha256 hash;

    sha256_begin(&hash);
    for (size_t size; start < end; start += size) {
        size = MIN(end - start, sizeof(chunk));
        if (fd_read_at(fd, chunk, size, start) < 0)
            return -1;
        sha256_add(&hash, chunk, size);
    }
    *digest = sha256_end(&hash);
    return 0;
}

int tail_find(int fd, uint64_t size, uint64_t sequence, struct seal *seal, struct error *err)
{
    return search_back(fd, &size, sequence, seal) < 0 ? fail_errno(err, "cannot read it") : 0;
}

int tail_check_opening(int fd, uint64_t size, struct error *err)
{
    char opening[sizeof(SEAL_OPENING)] = "";

    if (fd_read_at(fd, opening, MIN(size, sizeof(opening) - 1), 0) < 0)
        return fail_errno(err, "cannot read it");
    /* A power cut can leave zeros, which end the comparison early. */
    if (strncmp(opening, SEAL_OPENING, strlen(opening)) != 0)
        return fail(err, ERROR_AUDIT_ERROR, "it holds something else: name another file");
    return 0;
}

static int recover(int fd, uint64_t *size, struct tail *tail, struct error *err)
{
    char last;

    if (tail_check_opening(fd, *size, err) < 0)
        return -1;
    if (fd_read_at(fd, &last, 1, *size - 1) < 0)
        return fail_errno(err, "cannot read it");
    if (last != '\n' && reserve_write_all(fd, "\n", 1, RESERVE_FOR_RECORDS) < 0)
        return fail_errno(err, "cannot end its torn line");
    *size += last != '\n';
    uint64_t end = *size;
    if (search_back(fd, &end, UINT64_MAX, &tail->head) < 0 ||
        hash_range(fd, end, *size, &tail->torn_hash) < 0)
        return fail_errno(err, "cannot read it");
    tail->torn_size = *size - end;
    return 0;
}

int tail_read(int fd, uint64_t *size, struct tail *tail, struct error *err)
{
    *tail = (struct tail){0};
    if (*size == 0 || seal_before(fd, *size, &tail->head) > 0)
        return 0;
    return recover(fd, size, tail, err);
}
