#include "vmm/image/record.h"

#include "vmm/base/buffer.h"
#include "vmm/image/reference.h"

int image_record_load(struct image *image, int fd, struct error *err)
{
    SCOPED_BUFFER struct buffer text = {0};
    int64_t version;

    if (buffer_read_fd(&text, fd, "its record", IMAGE_RECORD_MAX, err) < 0)
        return -1;
    image->record = json_parse_object(text.data, text.size, err);
    if (!image->record)
        return fail(err, ERROR_BAD_IMAGE, "its record is damaged");
    if (!json_get_int(image->record, "version", 1, IMAGE_RECORD_VERSION, &version))
        return fail(err, ERROR_BAD_IMAGE, "its record is from a later release of mayfly");
    return image_record_read(image, err);
}

int image_record_read(struct image *image, struct error *err)
{
    image->digest = json_get_text(image->record, "digest");
    image->env = json_get(image->record, "env", json_type_array);
    image->entrypoint = json_get(image->record, "entrypoint", json_type_array);
    image->cmd = json_get(image->record, "cmd", json_type_array);
    image->user = json_get_text(image->record, "user");
    image->workdir = json_get_text(image->record, "workdir");
    image->warm_up = json_get(image->record, "warm_up", json_type_array);
    image->warm_imports = json_get_text(image->record, "warm_imports");
    return image_digest_hex(image->digest) ? 0
                                           : fail(err, ERROR_BAD_IMAGE, "its record has no digest");
}

json_object *image_record_layers(json_object *record)
{
    json_object *listed = json_get(record, "layers", json_type_array);

    if (listed)
        return json_copy(listed);
    json_object *layers = json_new_array();
    if (record) {
        json_object *only = json_new_object();

        json_set_text(only, "digest", json_get_text(record, "digest"));
        json_set_int(only, "size", (int64_t)image_record_size(record));
        json_append(layers, only);
    }
    return layers;
}

uint64_t image_record_size(json_object *record)
{
    int64_t size;

    return json_get_int(record, "size", 0, INT64_MAX / 1024, &size) ? (uint64_t)size : 0;
}
