#include "vmm/server/api/native/output_files.h"

#include "vmm/base/base64.h"
#include "vmm/base/units.h"

static int fail_too_large(const struct parcel *parcel, struct error *err)
{
    return fail(err, "too_large", "the files are over the server's --max-body of %s",
                units_format_size(parcel->limit).text);
}

static int begin(struct tree_sink *sink, const struct tree_entry *entry, struct error *err)
{
    struct parcel *parcel = CONTAINER_OF(sink, struct parcel, sink);

    buffer_free(&parcel->current);
    return entry->size > parcel->limit ? fail_too_large(parcel, err) : 0;
}

static int add(struct tree_sink *sink, const void *data, uint64_t size, struct error *err)
{
    static const char zeros[4 * KIB];
    struct parcel *parcel = CONTAINER_OF(sink, struct parcel, sink);

    if (size > parcel->limit - parcel->current.size)
        return fail_too_large(parcel, err);
    if (data)
        return buffer_append(&parcel->current, data, size, err);
    for (uint64_t done = 0; done < size; done += sizeof(zeros)) {
        if (buffer_append(&parcel->current, zeros, MIN(size - done, sizeof(zeros)), err) < 0)
            return -1;
    }
    return 0;
}

/* A sound guest sends no hard link here. Each would repeat a file's content at no cost to it. */
static int end(struct tree_sink *sink, const struct tree_entry *entry, struct error *err)
{
    struct parcel *parcel = CONTAINER_OF(sink, struct parcel, sink);
    SCOPED_BUFFER struct buffer text = {0};

    if (entry->kind != ENTRY_FILE || entry->unwanted)
        return TREE_LEFT_OUT;
    if (parcel->current.size > parcel->limit - parcel->size)
        return fail_too_large(parcel, err);
    if (json_object_array_length(parcel->contents) == PARCEL_FILES_MAX)
        return fail(err, "too_large", "there are over %d files: use an archive", PARCEL_FILES_MAX);
    if (base64_append(&text, parcel->current.data, parcel->current.size, err) < 0)
        return -1;
    json_append_text(parcel->contents, text.data ? text.data : "");
    parcel->size += parcel->current.size;
    buffer_free(&parcel->current);
    return 0;
}

void parcel_init(struct parcel *parcel, uint64_t limit)
{
    *parcel = (struct parcel){{begin, add, end}, limit, .contents = json_new_array()};
}

void parcel_free(struct parcel *parcel)
{
    buffer_free(&parcel->current);
    json_release(&parcel->contents);
}

void parcel_attach(const struct parcel *parcel, json_object *result)
{
    json_object *files = json_get(result, "files", json_type_array);

    for (size_t i = 0; i < json_object_array_length(files); i++)
        json_set(json_object_array_get_idx(files, i), "content_base64",
                 json_object_get(json_object_array_get_idx(parcel->contents, i)));
}
