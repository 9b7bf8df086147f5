/*
 * Building an image one layer at a time.
 *
 * A step turns a parent image into an image that has no name, and that a VM can boot like any
 * other. IMAGE_NONE stands for the empty image, as a parent and as an image to be named. An open
 * image stays usable whatever is removed or pruned meanwhile.
 *
 * Of the options, these functions use `max_size`, `show_progress`, `notice`, `owner` and `quota`.
 */
#pragma once

#include "vmm/image/import.h"

struct image_step {
    /* An OCI layer in a seekable file, or the input of `copy`; or -1. */
    int input;
    /* If set, the converter hands this to copy_apply() and does not apply `input` as a layer. */
    json_object *copy;
    const struct image *source; /* what `copy` reads from, or NULL */
    const char *cache_key;      /* any text, under which to cache the result; or NULL */
    int cancel;                 /* or -1. Once it is readable, fails with ERROR_INTERRUPTED. */
};

/* Opens the result as `image`, with the parent's settings. A step that changes nothing gives the
 * parent's digest. When the guest could stack no more layers, the top ones are merged. */
MUST_CHECK int image_step_apply(struct image *image, const struct image *parent,
                                const struct image_step *step, const struct image_options *options,
                                struct error *err);

/* Opens what a step of options->owner has cached under `key`. Returns 1, or 0 if there is nothing
 * usable. The settings are those that the step's parent had, so follow with image_configure(). */
MUST_CHECK int image_step_find(struct image *image, const char *key,
                               const struct image_options *options, struct error *err);

/*
 * The image's settings in the form of an OCI config, less the platform and the layers:
 * {"config": {"Env", "Cmd", "Labels", "OnBuild", ...}, "history": [...], "author"}.
 * "config" and "history" are always there. The caller owns the result. Members of "config" other
 * than Env, Entrypoint, Cmd, User and WorkingDir are as the image gave them: check their types.
 */
MUST_CHECK json_object *image_config(const struct image *image);
/* Replaces the settings of an open image with a config of that form. The warm-up stays. */
MUST_CHECK int image_configure(struct image *image, json_object *config, struct error *err);

/* Opens the stored files that `record` names, which is how an open image passes to another process.
 * It writes nothing, and holds the image (hold.h). The record may be malformed, but whoever wrote
 * it gets any layer whose digest they know: never pass one from a client. */
MUST_CHECK int image_open_record(struct image *image, json_object *record, struct error *err);

/* Stores `image` under `name`, with its settings and options->settings over them. Returns the
 * record, as the functions of import.h do. */
MUST_CHECK json_object *image_give_name(const char *name, const struct image *image,
                                        const struct image_options *options, struct error *err);
