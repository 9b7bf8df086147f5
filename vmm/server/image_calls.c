/* The builder's writes to the image store, which the confined server leaves to its spawner. */

#include "vmm/base/spawner.h"
#include "vmm/image/store.h"
#include "vmm/server/host_disk.h"
#include "vmm/server/private_images.h"
#include "vmm/server/wrap.h"

WRAP(int, image_step_apply, struct image *image, const struct image *parent,
     const struct image_step *step, const struct image_options *options, struct error *err)
{
    return (spawner_is_attached() ? private_images_apply
                                  : __real_image_step_apply)(image, parent, step, options, err);
}

WRAP(int, image_step_find, struct image *image, const char *key,
     const struct image_options *options, struct error *err)
{
    return (spawner_is_attached() ? private_images_find : __real_image_step_find)(image, key,
                                                                                  options, err);
}

WRAP(int, image_store_scratch, struct error *err)
{
    return spawner_is_attached() ? image_scratch_in(TEMPLATES_FOLDER, err)
                                 : __real_image_store_scratch(err);
}
