/*
 * The sink that writes a tree to a file system. Each operation uses one name in one open folder. An
 * existing file is replaced, never written through. An existing folder is merged into, and keeps
 * its mode. An entry that cannot be written is skipped and the copy continues, so the sink's calls
 * never fail: tree_writer_finish() reports the first such entry.
 */
#pragma once

#include "vmm/base/buffer.h"
#include "vmm/protocol/skip_list.h"
#include "vmm/protocol/tree.h"

struct tree_destination {
    int parent;       /* a folder; borrowed */
    const char *name; /* what the root is called there; "." for the parent itself */

    /* Set on the host. A guarded copy follows no link, replaces no file with a link, and makes no
     * link that leads out of the root. It skips the data of any existing Git repository, makes
     * nothing world-writable, and gives a file its name only once it is complete. */
    bool guarded;
    bool set_owner;
    uid_t uid;
    gid_t gid;

    /* These are for a guarded copy. The pointers may be NULL. */
    struct skip_list *skipped; /* gets each entry that is left out, but not an unwanted one */
    bool keep_existing;        /* the run failed: add entries, and replace none */
    /* Whether what exists at `path` is another output of this run. To replace it is a failure. */
    bool (*is_other_output)(const void *context, const char *path);
    const void *context;
};

#define TEMPORARY_NAME_SIZE 32

struct tree_writer {
    struct tree_sink sink;
    struct tree_destination to;

    struct open_folder {
        int fd;
        bool made;
        size_t links_before; /* the size of `links` when it was opened */
    } folders[TREE_DEPTH_MAX + 1];
    unsigned depth;
    unsigned skipping; /* how many of the open, nested entries are being skipped */

    const struct tree_entry *current; /* the open file */
    int file;
    uint64_t offset;
    bool ends_in_hole;
    char temporary[TEMPORARY_NAME_SIZE]; /* a name to remove, in the innermost folder; or "" */

    /* A guarded copy makes its symbolic links last, when it can tell where they lead. A folder that
     * holds one gets its mode and time after that. */
    struct buffer links;        /* of struct new_symlink */
    struct buffer link_folders; /* of struct link_folder; children before parents */
    struct open_folder root;    /* a copy of folders[0], once there is a link */

    struct error failure; /* has a code once something has failed */
};

void tree_writer_init(struct tree_writer *writer, const struct tree_destination *to);
/* Takes the source's status, removes any half-written file, makes the deferred links, and returns
 * the status of the whole copy. */
MUST_CHECK int tree_writer_finish(struct tree_writer *writer, int status, struct error *err);

/* Opens the folder that holds `path`, which is relative to `folder` and has no "..", following no
 * link. With `make`, missing folders are made. Sets *name to the last part. Fails with errno. */
MUST_CHECK int tree_open_parent(int folder, const char *path, bool make, const char **name);

/* Whether `name` exists and is Git's data: .git under any spelling, or a folder laid out like
 * one. */
bool tree_is_git_data(int folder, const char *name);
