/* Making images. Each function adds or replaces one name, or leaves the store as it was. It returns
 * the record that it stored, since the name may at once be given to another image. */
#pragma once

#include "vmm/image/image.h"
#include "vmm/image/reference.h"

/* All zeros is the default. */
struct image_options {
    const char *select;         /* which of several images in a layout or archive */
    uint64_t max_size;          /* of all layers unpacked; naming it lifts the limit on expansion */
    json_object *settings;      /* override the image's own: see image_record_apply() */
    struct fetch_options fetch; /* for a pull */
    bool show_progress;         /* if stderr is a terminal */
    const char *owner;          /* makes the image private (private.h); or NULL */
    /* The most that `owner` may store, or 0 for no limit. To stay within it, the owner's build
     * cache is dropped first. If that is not enough, the error is ERROR_QUOTA_EXCEEDED. */
    uint64_t quota;
    const int *cancel; /* or NULL. Once it is readable, a pull fails with ERROR_INTERRUPTED. */
    /* Called with a warning about anything left out of the image. May be NULL. */
    void (*notice)(const char *message);
};

/* From a folder, a file, or standard input if `path` is "-". */
MUST_CHECK json_object *image_import(const char *name, const char *path,
                                     const struct image_options *options, struct error *err);

MUST_CHECK json_object *image_pull(const char *name, const struct image_options *options,
                                   struct error *err);

/* From `base` with the file `layer`, an OCI layer, on top. */
MUST_CHECK json_object *image_derive(const char *name, const struct image *base, int layer,
                                     const struct image_options *options, struct error *err);

/* Parses a name, and refuses `default`. */
MUST_CHECK int image_parse_name(struct image_reference *reference, const char *name,
                                struct error *err);
/* Also refuses a digest in the name. That identifies exact content, which only a pull can verify.
 */
MUST_CHECK int image_parse_local_name(struct image_reference *reference, const char *name,
                                      struct error *err);
/* Refuses a name that an import or a build cannot give to an image. */
MUST_CHECK int image_check_name(const char *name, struct error *err);
MUST_CHECK int image_remove(const char *name, struct error *err);
