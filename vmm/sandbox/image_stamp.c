#include "vmm/sandbox/image_stamp.h"

#include "vmm/engine/snapshot.h"
#include "vmm/sandbox/hashed_copy.h"
#include "vmm/sandbox/spec.h"

#define fail_changed(err)                                                                          \
    fail(err, ERROR_BAD_SNAPSHOT,                                                                  \
         "the snapshot's image is damaged, or was overwritten. " SNAPSHOT_REMEDY)

struct file_stamp file_stamp_of(const struct stat *info)
{
    return (struct file_stamp){info->st_size, info->st_mtim.tv_sec, info->st_mtim.tv_nsec};
}

int image_stamp_take(struct image_stamp *stamp, const struct image *image)
{
    struct stat info;

    if (fstat(image->root, &info) < 0)
        return -1;
    stamp->root = file_stamp_of(&info);
    stamp->layer_count = layer_files_count(image->layers);
    for (size_t i = 0; i < stamp->layer_count; i++) {
        if (fstat(image->layers->fds[i], &info) < 0)
            return -1;
        stamp->layers[i] = file_stamp_of(&info);
    }
    return 0;
}

/* The layers' stamps are hashed, to keep the spec small: every listing reads it. */
static json_object *describe(const struct image_stamp *stamp)
{
    json_object *about = json_new_object();

    json_set_int(about, "size", stamp->root.size);
    json_set_int(about, "seconds", stamp->root.seconds);
    json_set_int(about, "nanoseconds", stamp->root.nanoseconds);
    if (stamp->layer_count > 0)
        json_set_text(about, "layers",
                      sha256_of(stamp->layers, stamp->layer_count * sizeof(*stamp->layers)).hex);
    return about;
}

void image_stamp_set(json_object *spec, const struct image_stamp *stamp)
{
    json_set(spec, "image_stamp", describe(stamp));
}

bool image_stamp_holds(json_object *spec, const struct image_stamp *stamp)
{
    SCOPED_JSON json_object *about = describe(stamp);

    return json_object_equal(about, spec_part(spec, "image_stamp"));
}

int image_stamp_check(json_object *spec, const struct image *image, struct error *err)
{
    struct hashed_copy copy = {image->root, -1, .from_name = "the image", .from_start = true};
    struct image_stamp stamp;
    struct layer_stack stack;

    if (image_stamp_take(&stamp, image) < 0)
        return fail_errno(err, "cannot read the image");
    if (image_stamp_holds(spec, &stamp))
        return 0;
    if (hashed_copy(&copy, (uint64_t)stamp.root.size, err) < 0)
        return -1;
    if (!hashed_copy_has_digest(&copy, json_get_text(spec_part(spec, "vm"), "image_digest")))
        return fail_changed(err);
    if (layer_stack_read(&stack, image->root, err) < 0)
        return -1;
    for (size_t i = 0; i < MIN(stack.count, stamp.layer_count); i++) {
        copy.from = image->layers->fds[i];
        if (hashed_copy(&copy, stack.layers[i].size, err) < 0)
            return -1;
        if (!hashed_copy_has_digest(&copy, layer_digest(&stack.layers[i]).text))
            return fail_changed(err);
    }
    return 0;
}
