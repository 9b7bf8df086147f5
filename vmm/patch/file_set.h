/* A tree as a patch sees it: paths, Git's ids for their content, and the content that it needs. */
#pragma once

#include <openssl/sha.h>

#include "vmm/base/buffer.h"
#include "vmm/base/sha256.h"
#include "vmm/base/sparse.h"
#include "vmm/protocol/ignore.h"

/* A larger file is treated as binary. */
#define TEXT_SIZE_MAX (32 * MIB)

/* The second is set only for a repository that uses it. */
struct blob_id {
    unsigned char sha1[SHA_DIGEST_LENGTH];
    unsigned char sha256[SHA256_SIZE];
};

struct file_entry {
    char *path;
    char *target; /* of a link */
    /* For a folder of a baseline, or NULL: `exclude`, the globs with which it was copied, and
     * `repository`, as in repository.h. The top of a copy, even a file, also has what
     * surroundings.h describes. */
    json_object *note;
    enum entry_kind kind; /* never a hard link. An ENTRY_GIT has no entries below it. */
    bool executable;
    bool stored;  /* the set's file has its content, at `offset` */
    bool ignored; /* in a baseline: ignored, and not in Git's index either */
    uint64_t offset;
    uint64_t size;
    struct blob_id id;
};

/* In the order of the tree. */
struct file_set {
    struct file_entry *entries;
    size_t count;
    size_t capacity;
    int fd; /* borrowed */
};

void file_entry_free(struct file_entry *entry);
void file_set_free(struct file_set *set);
#define SCOPED_FILE_SET SCOPED(file_set_free)

/* Takes what `entry` points to. */
struct file_entry *file_set_add(struct file_set *set, const struct file_entry *entry);
/* These return NULL if there is no such entry. */
struct file_entry *file_set_find(const struct file_set *set, const char *path);
struct file_entry *file_set_child(const struct file_set *set, const char *folder, const char *name);

/* Sets `content` to a link's target, or to a stored file of at most TEXT_SIZE_MAX. Fails if that
 * does not match its id. */
MUST_CHECK int file_set_read(const struct file_set *set, const struct file_entry *entry,
                             struct buffer *content, struct error *err);
/* Adds the rules of a folder's own .gitignore, if it has one. */
MUST_CHECK int file_set_add_rules(const struct file_set *set, const char *folder,
                                  struct ignore_rules *rules, struct error *err);
/* Fails with ERROR_TOO_COMPLEX if the rules have passed their bounds. */
MUST_CHECK int file_set_check_rules(const struct ignore_rules *rules, struct error *err);

struct blob_hash {
    SHA_CTX sha1;
    struct sha256 sha256;
    bool with_sha256;
};

/* The sink that fills a set. Set the members before `sink`, and free `small` afterwards. */
struct file_collector {
    struct file_set *set;
    uint64_t end; /* where in the set's file the next content goes */
    bool with_sha256;
    /* With this, it stores whatever differs from it. Without, it stores text up to `end_max`. */
    const struct file_set *before;
    uint64_t end_max;
    int root; /* of a tree that may have hard links */

    struct tree_sink sink;
    struct sparse_writer writer;
    unsigned git_depth;  /* how many open entries are in a .git, or are one */
    uint64_t expected;   /* the size that the open file was said to have */
    struct buffer small; /* the open file, unless it is large */
    bool is_large;
    struct blob_hash hash;
};
struct tree_sink *file_collector_sink(struct file_collector *collector);
