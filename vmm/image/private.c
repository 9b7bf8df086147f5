#include "vmm/image/private.h"

#include "vmm/image/garbage.h"
#include "vmm/image/store.h"

int image_private_open(struct image *image, const char *owner, const char *name, struct error *err)
{
    struct image_reference reference;

    *image = IMAGE_NONE;
    if (image_reference_parse(&reference, name, err) < 0) {
        err->code = ERROR_IMAGE_NOT_FOUND;
        return -1;
    }
    return image_store_open(image, &(struct image_place){.name = reference.name, .owner = owner},
                            err);
}

int image_private_remove(const char *owner, const char *name, struct error *err)
{
    struct image_reference reference;

    if (image_reference_parse(&reference, name, err) < 0)
        return -1;
    return image_store_remove(&(struct image_place){.name = reference.name, .owner = owner}, err);
}

json_object *image_private_list(const char *owner, struct error *err)
{
    return image_store_list_private(owner, err);
}

int image_private_usage(const char *owner, uint64_t *bytes, struct error *err)
{
    struct image_usage usage;

    if (image_usage_of(&(struct usage_query){.owner = owner}, &usage, err) < 0)
        return -1;
    *bytes = usage.layers;
    return 0;
}
