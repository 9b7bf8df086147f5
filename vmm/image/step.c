#include "vmm/image/step.h"

#include <string.h>

#include "vmm/base/fd.h"
#include "vmm/image/conversion.h"
#include "vmm/image/hold.h"
#include "vmm/image/record.h"
#include "vmm/image/store.h"

/* Leaves the result's files in `files`, and returns the start of its record. */
static json_object *convert(struct image_files *files, const char *name, const struct image *parent,
                            const struct image_step *step, const struct image_options *options,
                            struct error *err)
{
    SCOPED_IMAGE_FILES struct image_files source = IMAGE_FILES_NONE;
    SCOPED_JSON json_object *request = json_new_object();
    const struct conversion job = {.job = CONVERT_STEP,
                                   .name = name,
                                   .request = request,
                                   .options = options,
                                   .input = step->input,
                                   .cancel = step->cancel,
                                   .files = files,
                                   .source = &source};

    json_set_flag(request, "has_input", step->input >= 0);
    if (step->copy)
        json_set(request, "copy", json_copy(step->copy));
    if (image_files_borrow(files, parent, err) < 0 ||
        (step->source && image_files_borrow(&source, step->source, err) < 0))
        return NULL;
    SCOPED_JSON json_object *answer = conversion_run(&job, err);
    SCOPED_JSON json_object *record = conversion_record(answer, "build");
    if (!answer || image_record_apply(record, parent->record, err) < 0)
        return NULL;
    conversion_report_losses(answer, options);
    return TAKE(record);
}

int image_step_apply(struct image *image, const struct image *parent, const struct image_step *step,
                     const struct image_options *options, struct error *err)
{
    SCOPED_IMAGE_FILES struct image_files files = IMAGE_FILES_NONE;
    SCOPED_IMAGE struct image opened = IMAGE_NONE;
    SCOPED_JSON json_object *record = convert(&files, "the layer", parent, step, options, err);
    const struct image_commit commit = {
        .place = {step->cache_key, options->owner, .is_cache = true},
        .files = &files,
        .record = record,
        .quota = options->quota,
        .opened = &opened};

    *image = IMAGE_NONE;
    if (!record || image_store_commit(&commit, err) < 0)
        return -1;
    *image = opened;
    opened = IMAGE_NONE;
    return 0;
}

int image_step_find(struct image *image, const char *key, const struct image_options *options,
                    struct error *err)
{
    *image = IMAGE_NONE;
    if (image_store_open(image, &(struct image_place){key, options->owner, .is_cache = true},
                         err) == 0)
        return 1;
    return err->code == ERROR_OVERLOADED ? -1 : 0;
}

json_object *image_config(const struct image *image)
{
    return image_settings_to_config(image->record);
}

int image_configure(struct image *image, json_object *config, struct error *err)
{
    SCOPED_JSON json_object *settings = image_settings_from_config(config);
    SCOPED_JSON json_object *record = image->record ? json_copy(image->record) : json_new_object();

    image_settings_clear(record);
    if (image_record_apply(record, settings, err) < 0)
        return -1;
    json_release(&image->record);
    image->record = TAKE(record);
    /* The empty image has settings, but no digest. */
    return image_record_read(image, err) < 0 && image->root >= 0 ? -1 : 0;
}

/* Only the record of `default` has no size. */
static int open_shipped(struct image *image, struct error *err)
{
    SCOPED_IMAGE struct image shipped = IMAGE_NONE;

    if (image_open(&shipped, IMAGE_DEFAULT, err) < 0)
        return -1;
    if (strcmp(shipped.digest, image->digest) != 0)
        return fail(err, ERROR_IMAGE_CHANGED, "the image '" IMAGE_DEFAULT "' has been replaced");
    image->root = fd_take(&shipped.root);
    return 0;
}

int image_open_record(struct image *image, json_object *record, struct error *err)
{
    *image = IMAGE_NONE;
    image->record = json_copy(record);
    /* Only a record in the store may say which blobs a layer was made from. */
    json_object *layers = json_get(image->record, "layers", json_type_array);
    for (size_t i = 0; i < json_length(layers); i++) {
        json_object *layer = json_object_array_get_idx(layers, i);

        if (json_get_text(layer, "source"))
            json_set(layer, "source", NULL);
    }
    if (image_record_read(image, err) == 0 &&
        (image_record_size(record) ? image_store_open_files(image, err)
                                   : open_shipped(image, err)) == 0) {
        image_hold(image);
        return 0;
    }
    image_close(image);
    return -1;
}

json_object *image_derive(const char *name, const struct image *base, int layer,
                          const struct image_options *options, struct error *err)
{
    const struct image_step step = {.input = layer, .cancel = -1};
    SCOPED_IMAGE_FILES struct image_files files = IMAGE_FILES_NONE;
    struct image_reference reference;

    if (image_parse_local_name(&reference, name, err) < 0)
        return NULL;
    SCOPED_JSON json_object *record = convert(&files, reference.name, base, &step, options, err);
    if (record && conversion_store(reference.name, &files, record, options, err) == 0)
        return TAKE(record);
    error_prefix(err, "cannot build '%s'", name);
    return NULL;
}

json_object *image_give_name(const char *name, const struct image *image,
                             const struct image_options *options, struct error *err)
{
    SCOPED_IMAGE_FILES struct image_files files = IMAGE_FILES_NONE;
    SCOPED_JSON json_object *record = conversion_record(image->record, "build");
    struct image_reference reference;

    if (image->root < 0)
        return image_derive(name, image, -1, options, err);
    if (image_parse_local_name(&reference, name, err) < 0 ||
        image_files_borrow(&files, image, err) < 0 ||
        image_record_apply(record, image->record, err) < 0 ||
        conversion_store(reference.name, &files, record, options, err) < 0)
        return NULL;
    return TAKE(record);
}
