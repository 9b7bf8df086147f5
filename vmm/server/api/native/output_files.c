#include "vmm/server/api/native/output_files.h"

#include "vmm/base/base64.h"
#include "vmm/base/units.h"

static int fail_too_large(const struct output_files *output_files, struct error *err)
{
    return fail(err, ERROR_TOO_LARGE, "the files are over the server's --max-body of %s",
                units_format_size(output_files->limit).text);
}

static int begin(struct tree_sink *sink, const struct tree_entry *entry, struct error *err)
{
    struct output_files *output_files = CONTAINER_OF(sink, struct output_files, sink);

    buffer_free(&output_files->current);
    return entry->size > output_files->limit ? fail_too_large(output_files, err) : 0;
}

static int add(struct tree_sink *sink, const void *data, uint64_t size, struct error *err)
{
    static const char zeros[4 * KIB];
    struct output_files *output_files = CONTAINER_OF(sink, struct output_files, sink);

    if (size > output_files->limit - output_files->current.size)
        return fail_too_large(output_files, err);
    if (output_files->budget && output_files->budget->hold(output_files->budget, size, err) < 0)
        return -1;
    if (data) {
        buffer_append(&output_files->current, data, size);
        return 0;
    }
    for (uint64_t done = 0; done < size; done += sizeof(zeros))
        buffer_append(&output_files->current, zeros, MIN(size - done, sizeof(zeros)));
    return 0;
}

/* Hard links are left out. A well-behaved guest sends none here, and each would repeat a file's
 * content at no cost to the guest. */
static int end(struct tree_sink *sink, const struct tree_entry *entry, struct error *err)
{
    struct output_files *output_files = CONTAINER_OF(sink, struct output_files, sink);
    SCOPED_BUFFER struct buffer text = {0};

    if (entry->kind != ENTRY_FILE || entry->unwanted)
        return TREE_LEFT_OUT;
    if (output_files->current.size > output_files->limit - output_files->size)
        return fail_too_large(output_files, err);
    if (json_object_array_length(output_files->contents) == OUTPUT_FILES_MAX)
        return fail(err, ERROR_TOO_LARGE, "there are over %d files: use an archive",
                    OUTPUT_FILES_MAX);
    base64_append(&text, output_files->current.data, output_files->current.size);
    json_object *members = json_new_object();
    json_set_text(members, "content_base64", text.data ? text.data : "");
    if (entry->mode & S_IXUSR)
        json_set_flag(members, "executable", true);
    json_append(output_files->contents, members);
    output_files->size += output_files->current.size;
    buffer_free(&output_files->current);
    return 0;
}

void output_files_init(struct output_files *output_files, uint64_t limit)
{
    *output_files = (struct output_files){{begin, add, end}, limit, .contents = json_new_array()};
}

void output_files_free(struct output_files *output_files)
{
    buffer_free(&output_files->current);
    json_release(&output_files->contents);
}

void output_files_attach(const struct output_files *output_files, json_object *result)
{
    json_object *files = json_get(result, "files", json_type_array);

    for (size_t i = 0; i < json_object_array_length(files); i++) {
        json_object *members = json_object_array_get_idx(output_files->contents, i);

        if (!members)
            break;
        json_object_object_foreach (members, name, value) {
            json_set(json_object_array_get_idx(files, i), name, json_object_get(value));
        }
    }
}
