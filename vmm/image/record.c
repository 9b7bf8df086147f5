#include "vmm/image/record.h"

#include <string.h>

#include "vmm/base/buffer.h"
#include "vmm/base/memory.h"
#include "vmm/image/reference.h"
#include "vmm/image/store.h"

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

static bool is_text_list(json_object *value)
{
    if (!json_object_is_type(value, json_type_array))
        return false;
    for (size_t i = 0; i < json_object_array_length(value); i++) {
        if (!json_text(json_object_array_get_idx(value, i)))
            return false;
    }
    return true;
}

/* An entry that is not NAME=VALUE sets nothing, as under Docker. */
static void index_variables(json_object *by_name, json_object *list)
{
    for (size_t i = 0; list && i < json_object_array_length(list); i++) {
        const char *variable = json_text(json_object_array_get_idx(list, i));
        size_t length = strcspn(variable, "=");
        SCOPED_FREE char *name = text_copy_n(variable, length);

        if (length > 0 && variable[length])
            json_set_text(by_name, name, variable);
    }
}

static json_object *merge_variables(json_object *earlier, json_object *later)
{
    SCOPED_JSON json_object *by_name = json_new_object();
    json_object *merged = json_new_array();

    index_variables(by_name, earlier);
    index_variables(by_name, later);
    json_object_object_foreach (by_name, name, variable) {
        (void)name;
        json_append(merged, json_object_get(variable));
    }
    return merged;
}

static int apply_list(json_object *record, json_object *from, const char *key, struct error *err)
{
    json_object *list = json_object_object_get(from, key);

    if (!list)
        return 0;
    if (!is_text_list(list))
        return fail(err, ERROR_BAD_IMAGE, "the image's %s is not a list of strings", key);
    if (strcmp(key, "env") == 0)
        json_set(record, key, merge_variables(json_object_object_get(record, key), list));
    else if (json_object_array_length(list) > 0)
        json_set(record, key, json_object_get(list));
    else
        json_object_object_del(record, key);
    return 0;
}

static int apply_text(json_object *record, json_object *from, const char *key, struct error *err)
{
    json_object *value = json_object_object_get(from, key);
    const char *text = json_text(value);
    SCOPED_BUFFER struct buffer whole = {0};

    if (!value)
        return 0;
    if (!text)
        return fail(err, ERROR_BAD_IMAGE, "the image's %s is not a string", key);
    bool relative = strcmp(key, "workdir") == 0 && *text != '/';
    if (!*text) {
        json_object_object_del(record, key);
    } else {
        buffer_printf(&whole, "%s%s", relative ? "/" : "", text);
        json_set_text(record, key, whole.data);
    }
    return 0;
}

int image_record_apply(json_object *record, json_object *from, struct error *err)
{
    if (apply_list(record, from, "env", err) < 0 ||
        apply_list(record, from, "entrypoint", err) < 0 ||
        apply_list(record, from, "warm_up", err) < 0 ||
        apply_text(record, from, "warm_imports", err) < 0 ||
        apply_list(record, from, "cmd", err) < 0 || apply_text(record, from, "user", err) < 0)
        return -1;
    return apply_text(record, from, "workdir", err);
}
