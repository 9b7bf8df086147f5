/* The entries of a copy, with sizes and hashes that the host computed during the transfer. */
#pragma once

#include "vmm/base/sha256.h"
#include "vmm/copy/link_rule.h"
#include "vmm/protocol/skip_list.h"
#include "vmm/protocol/tree.h"

/* Limits for all of one sandbox's copies in one direction. */
#define COPY_ENTRIES_MAX 500000
#define COPY_NAMES_MAX (64 * MIB)

struct manifest_entry {
    char *path; /* within the copy; "" for its root */
    enum entry_kind kind;
    mode_t mode;
    uint64_t size;
    unsigned char sha256[SHA256_SIZE]; /* of a file's content, or a symbolic link's target */
    bool kept;                         /* it reached the other end */
};

/* In the order of the tree. All zeros is an empty one. */
struct manifest {
    struct manifest_entry *entries;
    size_t count;
    size_t capacity;
    struct skip_list skipped;
    /* For a finished input, its guest path with links resolved. For a patch, its folder in the
     * guest. Otherwise NULL. */
    char *root;
    char *alias; /* an input's second name (vmm/sandbox/input_aliases.h), or NULL */
};

void manifest_free(struct manifest *manifest);
#define SCOPED_MANIFEST SCOPED(manifest_free)

/* NULL if there is no such entry. */
struct manifest_entry *manifest_find(const struct manifest *manifest, const char *path);
bool manifest_entries_match(const struct manifest_entry *left, const struct manifest_entry *right);

static inline bool manifest_entry_is_file(const struct manifest_entry *entry)
{
    return entry->kind == ENTRY_FILE || entry->kind == ENTRY_HARD_LINK;
}

/* What copies have used. Bytes are counted as a disk would count them, and holes as data. */
struct copy_budget {
    uint64_t limit;
    uint64_t bytes;
    size_t entries;
    size_t names;
};
/* Past the limit, fails with ERROR_TOO_LARGE. */
MUST_CHECK int copy_budget_spend(struct copy_budget *budget, uint64_t bytes, struct error *err);

/* The filter that charges a budget and fills a manifest. Set the members before `sink`. */
struct manifest_recorder {
    struct manifest *manifest;
    struct copy_budget *budget;
    struct tree_sink *next;          /* may be NULL */
    struct tree_sink *observer;      /* may be NULL; also sees the entries that have only a name */
    const struct manifest *baseline; /* may be NULL; entries that match it are unwanted */
    const struct link_rule *links;   /* may be NULL */
    bool files_only; /* `next` keeps nothing else, so the rest is listed as skipped */

    struct tree_sink sink;
    struct sha256 hash;
};
struct tree_sink *manifest_sink(struct manifest_recorder *recorder);
