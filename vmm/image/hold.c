#include "vmm/image/hold.h"

#include <errno.h>
#include <fcntl.h>
#include <sys/file.h>
#include <unistd.h>

#include "vmm/base/fd.h"
#include "vmm/base/memory.h"
#include "vmm/image/reference.h"
#include "vmm/image/store_folder.h"

void image_hold(const struct image *image)
{
    if (image->root >= 0)
        (void)!TEMP_FAILURE_RETRY(flock(image->root, LOCK_SH));
}

/* A root that a record names has its layers among `used` already. */
void image_hold_list(json_object *used)
{
    struct error ignored;
    SCOPED_LISTING DIR *blobs = image_folder_list(STORE_BLOBS, &ignored);

    for (const char *file; (file = image_listing_next(blobs, LAYER_SUFFIX));) {
        SCOPED_FREE char *digest = text_format(DIGEST_PREFIX "%.64s", file);
        struct layer_stack stack;

        if (json_object_object_get(used, digest))
            continue;
        SCOPED_FD int root = openat(dirfd(blobs), file, O_RDONLY | O_CLOEXEC);
        if (root < 0 || flock(root, LOCK_EX | LOCK_NB) == 0 || errno != EWOULDBLOCK ||
            layer_stack_read(&stack, root, &ignored) < 0)
            continue;
        json_set_flag(used, digest, true);
        for (size_t i = 0; i < stack.count; i++)
            json_set_flag(used, layer_digest(&stack.layers[i]).text, true);
    }
}
