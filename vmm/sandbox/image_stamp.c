#include "vmm/sandbox/image_stamp.h"

#include <unistd.h>

#include "vmm/engine/snapshot.h"
#include "vmm/sandbox/hashed_copy.h"
#include "vmm/sandbox/spec.h"

static json_object *stamp_of(const struct stat *info)
{
    json_object *stamp = json_new_object();

    json_set_int(stamp, "size", info->st_size);
    json_set_int(stamp, "seconds", info->st_mtim.tv_sec);
    json_set_int(stamp, "nanoseconds", info->st_mtim.tv_nsec);
    return stamp;
}

void image_stamp_set(json_object *spec, const struct stat *info)
{
    json_set(spec, "image_stamp", stamp_of(info));
}

bool image_stamp_holds(json_object *spec, const struct stat *info)
{
    SCOPED_JSON json_object *stamp = stamp_of(info);

    return json_object_equal(stamp, spec_part(spec, "image_stamp"));
}

int image_stamp_check(json_object *spec, int image, struct error *err)
{
    struct hashed_copy copy = {image, -1, .from_name = "the image"};
    struct stat info;

    if (fstat(image, &info) < 0)
        return fail_errno(err, "cannot read the image");
    if (image_stamp_holds(spec, &info))
        return 0;
    if (hashed_copy(&copy, (uint64_t)info.st_size, err) < 0)
        return -1;
    if (!hashed_copy_has_digest(&copy, json_get_text(spec_part(spec, "vm"), "image_digest")))
        return fail(err, ERROR_BAD_SNAPSHOT,
                    "the snapshot's image is damaged, or was overwritten. " SNAPSHOT_REMEDY);
    return lseek(image, 0, SEEK_SET) < 0 ? fail_errno(err, "cannot read the image") : 0;
}
