/* Copies between the host and a guest. Paths in the guest are absolute. */
#pragma once

#include "vmm/base/buffer.h"
#include "vmm/copy/report.h"

/* What the copies in one direction have in common. */
struct copier {
    /* Opens a connection to the agent. `call` ("put", "get" or "layer") and `path` are for the
     * audit log. */
    int (*connect)(const void *context, const char *call, const char *path, struct link *link,
                   struct error *err);
    const void *context;
    struct tree_filter filter;
    struct copy_budget budget;
    const char *user;           /* owns what is copied in; NULL for root */
    bool quiesce;               /* kill the guest's processes before reading from it */
    struct link_rule links;     /* for what is copied out; each copy sets its output */
    int64_t deadline;           /* set by the first copy */
    struct tree_sink *observer; /* as in struct manifest_recorder */

    /* For copies out. */
    bool run_failed;                   /* only an output with `overwrite` may replace anything */
    const struct copy_report *earlier; /* the outputs so far, whose files must not be replaced */
    size_t earlier_count;
    const struct buffer *kept; /* if set, the guest prunes the tree: see FRAME_GET */
};

/* Each of these fills a manifest, which the caller frees even after a failure. */

/* Measures an input as files_put() would, without a guest. */
MUST_CHECK int files_measure(struct copier *copier, const struct copy_path *input,
                             struct manifest *manifest, struct error *err);
MUST_CHECK int files_put(struct copier *copier, const struct copy_path *input, const char *path,
                         struct manifest *manifest, struct error *err);
/*
 * Without `output` it only measures. What matches `baseline`, if there is one, is not written.
 * An entry that cannot be written is a failure, but the others are still copied.
 */
MUST_CHECK int files_get(struct copier *copier, const char *path, const struct copy_path *output,
                         const struct manifest *baseline, struct manifest *manifest,
                         struct error *err);

/* Writes one file that the host has made, at `output`, by the same rules. */
MUST_CHECK int files_write(struct copier *copier, const struct copy_path *output, const char *data,
                           size_t size, struct error *err);
/* The same, from the file `input`, and also to an inline output. */
MUST_CHECK int files_write_from(struct copier *copier, const struct copy_path *output,
                                const struct copy_path *input, struct manifest *manifest,
                                struct error *err);

/* Writes the root file system's changes to `fd` as an OCI layer tar, which is untrusted and is not
 * parsed here. `omit` is an array of the guest's paths, without links, to leave out. */
MUST_CHECK int files_get_layer(struct copier *copier, int fd, json_object *omit, struct error *err);
