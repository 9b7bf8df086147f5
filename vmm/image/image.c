#include "vmm/image/image.h"

#include <fcntl.h>
#include <string.h>

#include "vmm/base/fd.h"
#include "vmm/base/paths.h"
#include "vmm/image/record.h"
#include "vmm/image/reference.h"
#include "vmm/image/store.h"

static int open_default(struct image *image, struct error *err)
{
    SCOPED_FD int record = paths_open_shipped(IMAGE_DEFAULT ".json", err);

    if (record >= 0 && image_record_load(image, record, err) == 0)
        image->root = paths_open_shipped(IMAGE_DEFAULT ".sqfs", err);
    return image->root < 0 ? fail_within(err, "cannot open the image '" IMAGE_DEFAULT "'") : 0;
}

int image_open(struct image *image, const char *name, struct error *err)
{
    struct image_reference reference;

    *image = IMAGE_NONE;
    if (image_reference_parse(&reference, name, err) < 0) {
        err->code = ERROR_IMAGE_NOT_FOUND;
        return -1;
    }
    if (strcmp(reference.name, IMAGE_DEFAULT) == 0)
        return open_default(image, err);
    return image_store_open(image, &(struct image_place){.name = reference.name}, err);
}

int image_copy(struct image *copy, const struct image *image, struct error *err)
{
    *copy = (struct image){.root = open(fd_path(image->root).text, O_RDONLY | O_CLOEXEC),
                           .layers = layer_files_hold(image->layers),
                           .record = json_copy(image->record)};
    return copy->root < 0 ? fail_errno(err, "cannot open the image again")
                          : image_record_read(copy, err);
}

void image_close(struct image *image)
{
    fd_close(&image->root);
    layer_files_release(&image->layers);
    json_release(&image->record);
    *image = IMAGE_NONE;
}
