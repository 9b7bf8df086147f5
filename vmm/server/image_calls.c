/* The builder's writes to the image store, which the confined server leaves to its spawner. */
#include <fcntl.h>

#include "vmm/base/fd.h"
#include "vmm/base/paths.h"
#include "vmm/base/room.h"
#include "vmm/base/spawner.h"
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
    if (!spawner_is_attached())
        return __real_image_store_scratch(err);
    SCOPED_FD int folder = paths_open_state(TEMPLATES_FOLDER, err);
    if (folder < 0)
        return -1;
    const int file = openat(folder, ".", O_TMPFILE | O_RDWR | O_CLOEXEC, 0600);
    return file < 0 ? fail_state_write(err, "cannot make a file for the build") : file;
}
