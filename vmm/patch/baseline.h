/*
 * What was copied into a sandbox, kept on the host so that a patch can be made against it. The
 * guest has no say in it, so a patch's links can be checked against the host's real ones.
 *
 * It has each path's kind and id, and the content of text files. Git takes a binary patch by the
 * old file's id alone, so a data set costs no space here. A run's baseline is a file with no name.
 * A session's is BASELINE_FILE in its folder.
 */
#pragma once

#include "vmm/copy/files.h"
#include "vmm/patch/file_set.h"

#define BASELINE_FILE "baseline"

/* A baseline's file, open. */
struct baseline {
    int fd;
    uint64_t size; /* of its whole copies */
    /* A hash of the folders that the last copy went from and to, and how many in a row did. */
    struct sha256_digest route;
    size_t route_count;
};
#define BASELINE_NONE ((struct baseline){.fd = -1})

void baseline_close(struct baseline *baseline);
#define SCOPED_BASELINE SCOPED(baseline_close)

/* files_put(), which also adds the copy to `baseline`. Once that has `size_max` bytes, text is kept
 * by its id alone. */
MUST_CHECK int baseline_put(struct baseline *baseline, uint64_t size_max, struct copier *copier,
                            const struct copy_path *input, const char *path,
                            struct manifest *manifest, struct error *err);

/* Adds the copies in `added` to the baseline in a sandbox's folder. A copy replaces an earlier one
 * from the same place to the same place. A file that has other hard links is not changed. */
MUST_CHECK int baseline_save(const struct baseline *added, int folder, struct error *err);
/* If nothing was copied in, it succeeds with an empty baseline. */
MUST_CHECK int baseline_open(struct baseline *baseline, int folder, struct error *err);

/* Merges the copies into one set, whose paths start at the guest's root, without the first slash.
 * The file may have come from another host, and is checked. */
MUST_CHECK int baseline_load(const struct baseline *baseline, struct file_set *set,
                             struct error *err);

/* The rest is for baseline.c and baseline_file.c. */

/* The most that the indexes of a baseline's copies may hold together. */
#define BASELINE_INDEX_MAX (256 * MIB)
#define BASELINE_MAGIC "mfbase1"

/* A baseline is a series of copies: this header, the content, and an index. The header is written
 * last, so a copy that was cut short has zeros in its place. */
struct copy_header {
    char magic[8];
    uint64_t content_size;
    uint64_t index_size;
    unsigned char source[SHA256_SIZE];   /* a hash of the guest's path and the host's */
    unsigned char checksum[SHA256_SIZE]; /* of the index */
};

struct stored_copy {
    struct copy_header header;
    uint64_t start;
};

/* Appends a struct stored_copy for each copy that no later one replaces, oldest first. */
MUST_CHECK int baseline_list(const struct baseline *baseline, struct buffer *copies,
                             struct error *err);

#define fail_damaged_baseline(err)                                                                 \
    fail(err, ERROR_HOST_ERROR,                                                                    \
         "the record of what was copied in is damaged, or is of a later version")
