/*
 * Copies of a file or folder, for both the host and the agent. A source (tree_walk, tree_receive)
 * feeds a sink (a tree_sender, a tree_writer, or a filter in front of one).
 *
 * A tree holds files, folders and links, with their permission bits and modification times. It
 * has no way to express an owner or a setuid bit. Of a device, a socket or a FIFO it has only the
 * name, so that the host can report what was left out.
 */
#pragma once

#include <dirent.h>
#include <limits.h>
#include <sys/stat.h>

#include "vmm/protocol/link.h"

#define TREE_DEPTH_MAX 256

struct tree_entry {
    enum entry_kind kind;
    const char *path; /* within the tree, under PATH_MAX; "" for the root, a file or a folder */
    const char *name; /* the last part of the path */
    const char *target;
    mode_t mode;
    struct timespec mtime;
    uint64_t size; /* the expected size; the content may differ */
    bool unwanted; /* a filter sets this for `end`: drop the entry, unless it has children */
};

static inline bool tree_entry_is_name_only(const struct tree_entry *entry)
{
    return entry->kind == ENTRY_SPECIAL || entry->kind == ENTRY_GIT;
}

/* What `end` returns for an entry that the sink did not keep. */
#define TREE_LEFT_OUT 1

/* Each entry is a `begin`, its content, and an `end`. A source stops at the first failure. */
struct tree_sink {
    int (*begin)(struct tree_sink *sink, const struct tree_entry *entry, struct error *err);
    /* NULL `data` is a hole. */
    int (*data)(struct tree_sink *sink, const void *data, uint64_t size, struct error *err);
    int (*end)(struct tree_sink *sink, const struct tree_entry *entry, struct error *err);
};

struct tree_filter {
    /* Globs, ending with NULL; may be NULL. One with no slash matches a name at any depth, and
     * any other matches a path from the root. One that ends in a slash matches only folders. */
    const char *const *exclude;
    bool split_links; /* hard links become separate files */
    bool skip_git;    /* anything called .git becomes an ENTRY_GIT */
    /* For tree_walk(); may be NULL. Sees each entry but the root, with the folder that holds it. */
    bool (*omits)(void *context, int parent, const struct tree_entry *entry);
    void *context;
};

/* Orders paths as a tree does: a folder, then all that it holds, then its next sibling. */
int tree_compare_paths(const char *left, const char *right);

/* What follows `folder` in `path`: "" if they are the same, and NULL if `path` is not within it. */
const char *tree_path_below(const char *path, const char *folder);
/* Whether `size` bytes are a path that a tree could have: no part of it is empty, "." or "..". */
bool tree_path_is_plain(const char *path, size_t size);

bool tree_excludes(const struct tree_filter *filter, const struct tree_entry *entry);

/* Reads the regular file or folder `root`, following no link. `root` can be walked again. */
MUST_CHECK int tree_walk(int root, const struct tree_filter *filter, struct tree_sink *sink,
                         struct error *err);
/* Reads a tree from an untrusted peer. The sink sees only single-component names, each once, and
 * paths within the limits on length and depth. */
MUST_CHECK int tree_receive(struct link *link, const struct tree_filter *filter,
                            struct tree_sink *sink, struct error *err);

struct tree_sender {
    struct tree_sink sink;
    struct link *link;
    unsigned entries;
};
struct tree_sender tree_sender(struct link *link);

/* The path of the entry that a source is at. */
struct tree_path {
    char text[PATH_MAX];
    size_t length;
    unsigned depth;
};
/* Adds a name, within the limits on length and depth, and returns its copy. */
MUST_CHECK const char *tree_path_enter(struct tree_path *path, const char *name, struct error *err);
void tree_path_leave(struct tree_path *path);

/* The names in a folder, without "." and "..", in strcmp() order. Fails with errno. */
struct tree_listing {
    struct dirent **entries;
    int count;
};
MUST_CHECK int tree_list(int folder, struct tree_listing *listing);
void tree_listing_free(struct tree_listing *listing);
/* False too if it is not a folder that can be read. */
bool tree_is_empty(int folder);

/* Detects hard links. Sets *first to the path under which this file was seen before, or else to
 * NULL, and remembers `path`. `*seen` starts as NULL. */
void tree_links_find(void **seen, const struct stat *info, const char *path, const char **first);
void tree_links_free(void **seen);
