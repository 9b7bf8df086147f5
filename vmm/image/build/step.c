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

static struct sha256_digest key_with_hosts(const struct sha256_digest *key,
                                           const struct requested_egress *grant, size_t count,
                                           bool was_denied)
{
    SCOPED_BUFFER struct buffer text = {0};

    buffer_printf(&text, "%s %d %d", key->hex, grant->none, was_denied);
    for (size_t i = 0; i < count; i++)
        buffer_printf(&text, "%c%s", '\0', grant->allow[i]);
    return sha256_of(text.data, text.size);
}

static size_t count_hosts(const struct requested_egress *grant)
{
    size_t count = 0;

    while (grant->allow && grant->allow[count])
        count++;
    return count;
}

struct sha256_digest step_key_with_grant(const struct sha256_digest *key,
                                         const struct requested_egress *grant, bool was_denied)
{
    return key_with_hosts(key, grant, count_hosts(grant), was_denied);
}

/* Hosts that are added at the end run a step again only if it was denied something. So one that
 * failed for want of a host does not repeat those before it, and `apt-get update`, which succeeds
 * even with no network, is not remembered that way. */
int step_find_with_grant(const struct step *step, const struct sha256_digest *key,
                         const struct requested_egress *grant, struct image *image,
                         struct error *err)
{
    const size_t count = count_hosts(grant);
    /* Under a policy, an empty list is the widest: it gets all that the policy grants. */
    const size_t fewest = step->builder->request->sandbox.policy ? MIN(count, 1) : 0;
    int found = 0;

    for (size_t kept = count + 1; found == 0 && kept-- > fewest;) {
        const struct sha256_digest granted = key_with_hosts(key, grant, kept, false);

        found = step_find(step, &granted, image, err);
    }
    const struct sha256_digest denied = step_key_with_grant(key, grant, true);
    if (found == 0 && (found = step_find(step, &denied, image, err)) > 0)
        step_notice(step, "it was denied egress when it ran, so another grant will run it again");
    return found;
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
