/* A step's report and its place in the cache. builder.h declares these. */
#include <string.h>

#include "vmm/base/json_list.h"
#include "vmm/base/memory.h"
#include "vmm/image/build/builder.h"

/* Raise this when an instruction's meaning changes, so that no older layer is taken for it. */
#define STEP_KEY_VERSION 1

void step_report(const struct step *step, enum build_event_kind kind, const char *text, size_t size)
{
    const struct build_hooks *hooks = &step->builder->request->hooks;
    struct build_event event = step->event;

    event.kind = kind;
    event.text = text;
    event.size = size;
    if (hooks->report)
        hooks->report(hooks->context, &event);
}

void step_notice(const struct step *step, const char *format, ...)
{
    va_list arguments;

    va_start(arguments, format);
    SCOPED_FREE char *text = text_vformat(format, arguments);
    va_end(arguments);
    step_report(step, BUILD_NOTICE, text, strlen(text));
}

/* A layer is found only by the key that made it, under the policy that allowed it, and with the
 * secrets that it could use. */
struct sha256_digest step_key(const struct step *step, const struct image *parent,
                              json_object *work)
{
    const struct sandbox_request *caller = &step->builder->request->sandbox;
    SCOPED_JSON json_object *key = json_new_array();
    size_t size;

    json_append(key, json_object_new_int(STEP_KEY_VERSION));
    json_append_text(key, caller->key_id);
    json_append_text(key, caller->policy ? caller->policy->hash.hex : NULL);
    json_append(key, json_new_text_array(caller->requested_egress.secrets));
    json_append_text(key, parent->digest);
    /* A cached image comes with its parent's warm-up. */
    json_append(key, json_object_get(parent->warm_up));
    json_append_text(key, parent->warm_imports);
    json_append(key, json_object_get(work));
    const char *text = json_format(key, false, &size);
    return sha256_of(text, size);
}

static void replace(struct image *image, struct image *with)
{
    image_close(image);
    *image = *with;
    *with = IMAGE_NONE;
}

int step_find(const struct step *step, const struct sha256_digest *key, struct image *image,
              struct error *err)
{
    SCOPED_IMAGE struct image found = IMAGE_NONE;
    const int status = step->builder->no_cache
                           ? 0
                           : image_step_find(&found, key->hex, &step->builder->request->image, err);

    if (status > 0)
        replace(image, &found);
    return status;
}

int step_apply(const struct step *step, struct image_step *layer, struct image *image,
               struct error *err)
{
    SCOPED_IMAGE struct image made = IMAGE_NONE;
    struct image_options options = step->builder->request->image;

    options.show_progress = false;
    layer->cancel = step->builder->request->sandbox.cancel;
    if (image_step_apply(&made, image, layer, &options, err) < 0)
        return -1;
    replace(image, &made);
    return 0;
}

int step_copy_image(struct image *copy, const struct image *image, struct error *err)
{
    return image->root < 0 ? 0 : image_copy(copy, image, err);
}
