/*
 * The host's ends of copies. Each is opened once, before the VM starts, and from then on only the
 * descriptor is used. So the file that was checked is the one that is read or written.
 */
#pragma once

#include <stdbool.h>
#include <sys/types.h>

#include "vmm/base/error.h"

/* The most that is taken from a pipe, which has to be held in memory. */
#define COPY_PIPE_MAX (1 * GIB)

struct copy_path {
    char *host;  /* as the caller named it, for messages */
    char *guest; /* absolute, or relative to the working directory */

    /* An input: the file or folder. An output: the nearest folder that exists, as O_PATH. */
    int fd;
    /* An output: its path from `fd`, without ".."; "." if `fd` is the destination itself. */
    char *rest;
    bool overwrite;         /* an output: even a run that failed replaces what is there */
    bool lent;              /* an input: it is left out of the image being built */
    bool has_default_place; /* an input: its caller named no GUEST, so it is under /task */
    /* An output may be a patch, and not the guest's files. For the folder that was copied in,
     * `guest` is not used. */
    enum {
        PATCH_NONE,
        PATCH_OF_PROJECT,
        PATCH_OF_GUEST_PATH
    } patch;

    /* The caller supplies or receives the content, as over HTTP, so no host file is touched: `fd`
     * is -1 and `host` is only a name. An input is a file, or a folder if `mode` says so, and an
     * output goes to `sink`. The pointers are borrowed. */
    struct inline_file {
        bool is_set;
        const char *data;
        size_t size;
        mode_t mode;
        struct tree_sink *sink;
        bool optional;                      /* an output that need not exist */
        const struct inline_entry *entries; /* of a folder: see inline_tree.h */
        size_t entry_count;
    } inline_file;
};
#define COPY_PATH_NONE ((struct copy_path){.fd = -1})

/* `host` may lead through links. A pipe is read to its end now, and becomes a file. */
MUST_CHECK int copy_path_open_input(struct copy_path *copy_path, const char *host,
                                    const char *guest, struct error *err);
/* The same, but refuses a pipe. Use it for a path that a policy has yet to allow, which must be
 * neither waited for nor drained. */
MUST_CHECK int copy_path_open_stored_input(struct copy_path *copy_path, const char *host,
                                           const char *guest, struct error *err);
/* The same, for a file that is read on the host and is not copied to the guest. */
MUST_CHECK int copy_path_open_stored_file(struct copy_path *copy_path, const char *host,
                                          struct error *err);
/* Creates nothing yet. Refuses a link, a device, a path in Git's data, and (without `overwrite`) a
 * folder that is not empty. */
MUST_CHECK int copy_path_open_output(struct copy_path *copy_path, const char *host,
                                     const char *guest, bool overwrite, struct error *err);
/* For either direction. A name that cannot be a path fails with ERROR_BAD_PATH. */
MUST_CHECK int copy_path_inline(struct copy_path *copy_path, const char *guest,
                                struct inline_file inline_file, struct error *err);
void copy_path_close(struct copy_path *copy_path);

/* Whether the host has a file where an output would go. */
bool copy_path_holds_file(const struct copy_path *output);
bool copy_path_is_folder(const struct copy_path *input);
