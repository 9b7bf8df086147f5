/* A root image, opened for a VM to boot. */
#pragma once

#include "vmm/base/json.h"
#include "vmm/base/layer_files.h"
#include "vmm/image/fetch_options.h"

#define IMAGE_DEFAULT "default"

/* Strings and arrays are borrowed from `record`. Whatever the image does not set is NULL. */
struct image {
    int root; /* read-only: the only layer, or else the stack file that lists them */
    const struct layer_files *layers; /* NULL if `root` is the only layer */
    const char *digest;               /* "sha256:..." of `root` */
    json_object *env;                 /* an array of "NAME=VALUE" */
    json_object *entrypoint;          /* arrays of strings */
    json_object *cmd;
    const char *user; /* USER[:GROUP], as names or numbers */
    const char *workdir;
    json_object *warm_up;     /* a command, as an array of strings */
    const char *warm_imports; /* names of Python modules, with commas between them */
    json_object *record;
};
#define IMAGE_NONE ((struct image){.root = -1})

/* An unknown name fails with the code ERROR_IMAGE_NOT_FOUND. Never uses the network. */
MUST_CHECK int image_open(struct image *image, const char *name, struct error *err);

struct pull_settings {
    bool show_progress; /* a terminal on stderr gets a progress bar */
    int cancel;        /* or -1. When it becomes readable, the pull fails with ERROR_INTERRUPTED. */
    const char *queue; /* or NULL. Callers that name one queue pull one image at a time. */
    struct fetch_options fetch;
};
/* Like image_open(), but first pulls a missing image whose name has a tag, a digest or a slash.
 * Callers that race share one download, and its failure. */
MUST_CHECK int image_open_or_pull(struct image *image, const char *name,
                                  const struct pull_settings *settings, struct error *err);
/* A handle on the same image that shares nothing with `image`, which other threads may be reading.
 */
MUST_CHECK int image_copy(struct image *copy, const struct image *image, struct error *err);
void image_close(struct image *image);
#define SCOPED_IMAGE SCOPED(image_close)
